"""Failures that would come late in a run: saving, evaluation, resuming, memory, and ending early."""
