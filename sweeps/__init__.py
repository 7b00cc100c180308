"""Runs trainguard over every language-model architecture of the installed Transformers."""
