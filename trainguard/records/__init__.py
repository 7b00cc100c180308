"""A run's record of its model, with which `verify` compares a saved folder."""
