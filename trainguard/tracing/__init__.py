"""Traces the operations of one forward pass through a model."""
