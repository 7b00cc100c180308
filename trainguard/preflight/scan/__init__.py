"""Reads a Trainer's data without training."""
