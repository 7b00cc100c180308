"""Whether the saved model is the one that was trained. These rules run in `trainguard verify`."""
