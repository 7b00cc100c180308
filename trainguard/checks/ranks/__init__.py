"""The processes of a distributed run: whether they keep the same model and split the data between them."""
