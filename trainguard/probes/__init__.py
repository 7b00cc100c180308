"""Experiments on a model that leave no trace."""
