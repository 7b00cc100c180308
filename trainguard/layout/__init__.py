"""Stride and shape reasoning, for use in models and kernels."""

from trainguard.layout._views import explain_view

__all__ = ["explain_view"]
