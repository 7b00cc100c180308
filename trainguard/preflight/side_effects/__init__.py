"""Keeps a checked script from training and from uploading. `trainguard.sandbox` keeps it off the user's files."""
