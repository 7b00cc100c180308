"""Findings and reports as text and JSON."""
