"""Trains healthy runs that are hard to judge under the guard, verifies each saved model, and counts false alarms."""
