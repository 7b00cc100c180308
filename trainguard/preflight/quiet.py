"""Keeps a command's standard output for its report."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from trainguard.engine.bad_input import as_bad_input


@contextmanager
def checking(failure: str) -> Iterator[None]:
    """Sends all that libraries, the user's code and their child processes print to standard error.

    Whatever they raise becomes a `BadInput` that begins with `failure`.
    """
    if "datasets" not in sys.modules:  # These are read at import.
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("DATASETS_VERBOSITY", "critical")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), as_bad_input("preflight", failure):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
