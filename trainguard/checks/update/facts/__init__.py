"""Facts about the weights that a run can change, and about what its optimizer steps do."""
