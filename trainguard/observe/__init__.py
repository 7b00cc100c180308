"""Reads facts from live objects: models, tokenizers, batches, and the calls that a step makes."""
