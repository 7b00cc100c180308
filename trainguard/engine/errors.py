"""Keeps trainguard's own bugs from costing a run."""

import os
from typing import Any

from trainguard.findings import Skipped, TrainGuardError
from trainguard.render.text import describe


class InternalError(Skipped):
    """An exception inside trainguard, which makes the report incomplete."""


def also_like(error: TrainGuardError, cause: BaseException) -> TrainGuardError:
    """The same error, which the program's `except` clauses for the run's own exception catch too."""
    if isinstance(error, type(cause)):
        return error
    members = {
        "__module__": TrainGuardError.__module__,
        "__str__": BaseException.__str__,
        "__reduce__": lambda _: error.__reduce__(),
    }
    try:
        kind: Any = type(TrainGuardError.__name__, (TrainGuardError, type(cause)), members)
        joined = kind.__new__(kind)
    except Exception:  # A class may refuse subclasses, or need arguments.
        return error
    vars(joined).update(vars(cause), findings=error.findings)
    joined.args = error.args
    return joined


def internal_error(rule: str, error: Exception) -> InternalError:
    """The test suite sets TRAINGUARD_RERAISE, so that no bug hides behind this."""
    if os.environ.get("TRAINGUARD_RERAISE") == "1":
        raise error
    return InternalError(rule, f"trainguard itself failed: {describe(error)}")
