"""Tensors whose strides or axes are not what the code takes them for."""
