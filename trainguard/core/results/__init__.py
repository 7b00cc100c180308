"""How good the model is: counts of its predictions, their scores, and the log of both."""
