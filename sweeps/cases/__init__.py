"""What the sweeps of whole training runs share. They use only the public API of trainguard."""
