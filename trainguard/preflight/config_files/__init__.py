"""Reads a config file, and judges its keys, values and launch settings."""
