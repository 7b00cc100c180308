"""Preflight of a script whose loop no Trainer runs."""
