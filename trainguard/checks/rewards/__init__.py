"""Reinforcement and preference runs: whether rewards, reference and sampler let the policy learn."""
