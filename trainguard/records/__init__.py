"""A run's record: what was trained on what, and how it went. Reading and comparing records imports no torch."""
