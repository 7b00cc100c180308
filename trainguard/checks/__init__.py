"""One folder for each family of rules, with its `facts`, `monitors`, `readers` and `rules`."""
