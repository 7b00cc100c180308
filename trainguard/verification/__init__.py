"""Loads a saved folder as its next user would, and compares it with the run's record."""
