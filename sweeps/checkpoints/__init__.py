"""Fine-tunes real checkpoints under the guard, once as they should be and once with their targets shuffled.

The first run must draw no warning and show its gain. The second must draw a warning about its result.
"""
