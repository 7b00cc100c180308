"""Data files and datasets that are not what the run takes them for."""
