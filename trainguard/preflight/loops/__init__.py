"""Preflight of a script with a custom training loop."""
