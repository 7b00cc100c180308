"""On the PYTHONPATH of the programs that a checked script starts."""
