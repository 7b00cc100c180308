"""Tensors whose strides, shapes or axes differ from what the code assumes."""
