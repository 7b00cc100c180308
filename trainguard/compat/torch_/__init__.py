"""Private and version-dependent parts of torch."""
