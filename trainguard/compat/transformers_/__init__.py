"""Private and version-dependent parts of Transformers."""
