"""Keeps the code that a check runs from training and from changing the output folder."""
