"""Training configs with unknown keys, invalid values or conflicting settings."""
