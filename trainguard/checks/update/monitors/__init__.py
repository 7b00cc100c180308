"""Monitors turn the events of a run into facts."""
