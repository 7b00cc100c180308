"""Facts about axes, leaks, shapes, attention heads, kernels and strides."""
