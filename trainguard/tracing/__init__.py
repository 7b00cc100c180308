"""Watches the operations of one pass through a model."""
