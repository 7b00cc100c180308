"""Stateless readers of models, tokenizers, batches and source locations."""
