"""Chooses the rows that a report shows, and counts the lengths of a live run's first batches."""

from typing import Any

import numpy as np

from trainguard.engine.log import logger
from trainguard.facts.labels import Supervision
from trainguard.facts.setup import Setup
from trainguard.findings import Finding, Report
from trainguard.monitors.token_rows import TokenRows, places

MEASURED_BATCHES = 64
MAX_NAMED_ROWS = 4


class SampleCollector:
    """Keeps the first rows, and one for each finding that a batch leads to."""

    def __init__(self, report: Report, setup: Setup, *, live: bool) -> None:
        self._data = data = report._data
        data.rows.clear()
        data.lengths.clear()
        data.limit, data.positions = length_limit(setup.args), setup.model.max_positions
        self._layout = TokenRows(setup, abridged=data.abridged)
        self._wanted, self._named = data.wanted_rows, MAX_NAMED_ROWS if data.abridged else 0
        self._measured = MEASURED_BATCHES if live else 0

    def take(self, supervision: Supervision, findings: list[Finding]) -> None:
        """`findings` are the new ones that this batch has led to."""
        number = supervision.batch.number
        try:
            if number <= self._measured and supervision.ids is not None:
                self._data.lengths.update(_lengths(supervision))
            if self._wanted or (findings and self._named):
                self._keep(supervision, number, findings)
        except Exception as error:  # A picture is not worth a check.
            self._wanted = self._named = self._measured = 0
            logger.warning("trainguard cannot show the rows of this run: %r", error)

    def _keep(self, supervision: Supervision, number: int, findings: list[Finding]) -> None:
        available, rows = places(supervision), supervision.batch.rows
        first = list(available[: self._wanted])
        self._wanted = self._wanted - len(first) if available else 0
        named = {finding.rows[0] for finding in findings if finding.rows}
        others = [at for at in available[len(first) :] if at < len(rows) and rows[at] in named][: self._named]
        self._named -= len(others)
        for place in first + others:
            self._data.rows += self._layout.of(supervision, place, number)


def length_limit(args: Any) -> int | None:
    """The length at which rows were cut, where the trainer does the cutting. Packing loses nothing."""
    return None if getattr(args, "packing", False) else getattr(args, "max_length", None)


def _lengths(supervision: Supervision) -> list[int]:
    assert supervision.ids is not None
    rows, width = supervision.ids.shape
    if supervision.batch.offsets:
        return np.diff([*supervision.batch.offsets, width]).tolist()
    return [width] * rows if supervision.mask is None else [int(np.count_nonzero(row)) for row in supervision.mask]
