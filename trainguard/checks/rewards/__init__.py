"""Reinforcement learning and preference training: rewards, the reference model and the sampler."""
