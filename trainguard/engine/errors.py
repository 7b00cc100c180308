"""Keeps a bug in trainguard from stopping a run."""

import os
import re
from pathlib import Path
from traceback import walk_tb
from typing import Any

from trainguard.core.findings import Skipped, TrainGuardError
from trainguard.render.text import describe


class InternalError(Skipped):
    """An exception inside trainguard, which makes the report incomplete."""


class LostDevice(InternalError):
    """A kernel of the run failed, and trainguard's code got the error. The reason ends in the device's error."""


_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
LOST = "a kernel of the run has failed, and the device can no longer be used: "
_DEVICE_FAULT = re.compile(
    r"\b(CUDA|HIP)\b.*(device-side assert|illegal (memory access|instruction)|misaligned address|launch failure)"
)


def is_device_fault(text: str) -> bool:
    """Whether it is one of the errors that end a device's context, and that each later call to it raises again."""
    return _DEVICE_FAULT.search(text) is not None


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
    if is_device_fault(text := describe(error)):
        return LostDevice(rule, LOST + text)
    if os.environ.get("TRAINGUARD_RERAISE") == "1":
        raise error
    return InternalError(rule, f"trainguard itself failed: {text}")


def custom_rule_error(rule: str, error: Exception) -> InternalError:
    """Names the innermost line of the traceback that is in the rule's file."""
    if isinstance(entry := internal_error(rule, error), LostDevice):
        return entry
    lines = [(frame.f_code.co_filename, number) for frame, number in walk_tb(error.__traceback__)]
    file = next((name for name, _ in lines if not name.startswith(_PACKAGE)), None)
    where = "" if file is None else f" at {Path(file).name}:{dict(lines)[file]}"
    hint = "set TRAINGUARD_RERAISE=1 for the traceback"
    return InternalError(rule, f"the custom rule raised {describe(error)}{where}; {hint}")
