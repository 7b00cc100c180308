"""Rules about what the optimizer does to the weights."""
