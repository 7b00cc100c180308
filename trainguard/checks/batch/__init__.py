"""Faults in a batch, found before the model sees it."""
