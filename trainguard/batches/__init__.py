"""The data path: collation, the one repair, and each batch's way from the loader to the trainer."""
