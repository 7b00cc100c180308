"""Trains a config for `trainguard run CONFIG`."""
