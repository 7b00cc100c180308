"""Training configs that the installed libraries will not read as they were meant."""
