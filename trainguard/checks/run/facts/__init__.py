"""Facts about saving, evaluation, resuming, memory and the end of a run."""
