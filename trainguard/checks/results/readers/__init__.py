"""Takes predictions and targets from the real pass, and counts them."""
