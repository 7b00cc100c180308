"""Runs a model in a dry run, on real, fake or tiny weights."""
