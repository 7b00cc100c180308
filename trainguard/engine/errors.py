"""Keeps trainguard's own bugs from costing a run."""

import os
from dataclasses import dataclass

from trainguard.render.text import describe


@dataclass(frozen=True)
class InternalError:
    """An exception inside trainguard, on its way to becoming a `skipped` entry."""

    rule: str
    reason: str


def internal_error(rule: str, error: Exception) -> InternalError:
    """The test suite sets TRAINGUARD_RERAISE, so that no bug hides behind this."""
    if os.environ.get("TRAINGUARD_RERAISE") == "1":
        raise error
    return InternalError(rule, f"trainguard itself failed: {describe(error)}")
