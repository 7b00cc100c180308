"""Explains problems in data files, after the run's loader has read them or failed to."""
