"""Communication between the guards of a distributed run."""
