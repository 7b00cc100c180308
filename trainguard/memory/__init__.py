"""Counts the memory that a job would take, by running one optimizer step of its trainer on tensors that hold none."""
