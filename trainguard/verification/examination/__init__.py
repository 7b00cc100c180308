"""Runs the saved model and its base on the rows that the run recorded."""
