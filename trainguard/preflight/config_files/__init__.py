"""Reads a config file, and checks its keys, values and launch settings."""
