"""Monitors turn the events of a run into facts. A file here that defines one is found by itself."""
