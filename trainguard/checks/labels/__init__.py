"""What the model is trained on: its targets, masks and special tokens."""
