"""The live guard: what runs inside a training process."""
