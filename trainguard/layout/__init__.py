"""Helpers for strides and shapes, for use in models and kernels."""

from trainguard.layout._contract import contract
from trainguard.layout._linear import linear_shape
from trainguard.layout._strides import canonical_strides, explain_view

__all__ = ["canonical_strides", "contract", "explain_view", "linear_shape"]
