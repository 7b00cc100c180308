"""Keeps a checked script from training and from uploading. `trainguard.sandbox` protects the user's files."""
