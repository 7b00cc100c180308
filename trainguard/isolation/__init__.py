"""Runs user code in a forked process, so that it has no effect on the training run."""

CHECK_VARIABLE = "TRAINGUARD_CHECK"
"""Set in each process that runs in the sandbox of `trainguard check`."""
