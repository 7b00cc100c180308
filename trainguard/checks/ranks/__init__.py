"""Rules about the processes of a distributed run: whether they hold one model and divide the data."""
