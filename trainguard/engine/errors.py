"""Keeps trainguard's own bugs from costing a run."""

import os

from trainguard.findings import Skipped
from trainguard.render.text import describe


class InternalError(Skipped):
    """An exception inside trainguard, which makes the report incomplete."""


def internal_error(rule: str, error: Exception) -> InternalError:
    """The test suite sets TRAINGUARD_RERAISE, so that no bug hides behind this."""
    if os.environ.get("TRAINGUARD_RERAISE") == "1":
        raise error
    return InternalError(rule, f"trainguard itself failed: {describe(error)}")
