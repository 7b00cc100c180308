"""The result: whether the model has learned, beside a constant answer, its base and its earlier checkpoints."""
