"""What the model is taught."""
