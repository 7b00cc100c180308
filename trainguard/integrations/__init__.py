"""Plugins that a framework loads by name."""
