"""Plain data about how good the model is."""
