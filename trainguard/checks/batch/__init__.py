"""Faults in a batch, most of which are found before the model sees it."""
