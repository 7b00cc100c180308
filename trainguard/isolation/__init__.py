"""Runs an experiment where it can leave nothing behind."""

CHECK_VARIABLE = "TRAINGUARD_CHECK"
"""Is set in each process of a private view."""
