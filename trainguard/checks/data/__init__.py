"""Data files and datasets that the run reads or prepares differently than intended."""
