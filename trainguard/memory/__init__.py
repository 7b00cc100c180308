"""Estimates a job's memory by running one optimizer step of its trainer on tensors that have no storage."""
