"""Whether what was saved is the model that was trained. `trainguard verify` judges these."""
