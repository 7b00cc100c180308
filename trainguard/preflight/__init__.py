"""Preflight: a config becomes a real Trainer around a weightless model, and that Trainer is checked."""
