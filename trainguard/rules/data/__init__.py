"""Data files and data sets that are not what the run takes them for."""
