"""Runs an experiment where it can leave nothing behind."""
