"""Turns facts into findings, and findings into a report."""
