"""Collects the rows that a report shows, and the row lengths of a live run's first batches."""

from typing import Any

import numpy as np

from trainguard.checks.labels.readers.token_rows import TokenRows, row_indices
from trainguard.core.facts.setup import Setup
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import Finding, Report, skip
from trainguard.core.settings import CheckOptions
from trainguard.engine.log import logger
from trainguard.inspection.source import describe

MEASURED_BATCHES = 64
MAX_NAMED_ROWS = 4


class SampleCollector:
    """Keeps the first rows, and one for each finding that a batch leads to."""

    def __init__(self, report: Report, setup: Setup, options: CheckOptions, *, live: bool) -> None:
        self._report = report
        self._data = data = report._data
        data.rows.clear()
        data.lengths.clear()
        data.limit, data.positions = length_limit(setup.args), setup.model.max_positions
        self._layout = TokenRows(setup, abridged=options.shortens_rows)
        self._wanted, self._named = options.shown_rows, MAX_NAMED_ROWS if options.shortens_rows else 0
        self._measured = MEASURED_BATCHES if live else 0

    def take(self, supervision: Supervision, findings: list[Finding]) -> None:
        """`findings` are the new ones that this batch has led to."""
        number = supervision.batch.number
        try:
            if number <= self._measured and supervision.ids is not None:
                self._data.lengths.update(_lengths(supervision))
                self._data.has_padding = self._data.has_padding or not supervision.real.all()
            if self._wanted or (findings and self._named):
                self._keep(supervision, number, findings)
        except Exception as error:  # The label rules go on without the displayed rows.
            self._wanted = self._named = self._measured = 0
            reason = f"trainguard itself failed to show the rows: {describe(error)}"
            skip(self._report, "report", reason, incomplete=True)
            logger.warning("%s", reason)

    def _keep(self, supervision: Supervision, number: int, findings: list[Finding]) -> None:
        available, rows = row_indices(supervision), supervision.batch.rows
        first = list(available[: self._wanted])
        self._wanted = self._wanted - len(first) if available else 0
        named = {finding.rows[0] for finding in findings if finding.rows}
        others = [at for at in available[len(first) :] if at < len(rows) and rows[at] in named][: self._named]
        self._named -= len(others)
        for index in first + others:
            self._data.rows += self._layout.of(supervision, index, number)


def length_limit(args: Any) -> int | None:
    """The length at which the trainer truncates rows, if it does. Packing loses no tokens."""
    return None if getattr(args, "packing", False) else getattr(args, "max_length", None)


def _lengths(supervision: Supervision) -> list[int]:
    assert supervision.ids is not None
    rows, width = supervision.ids.shape
    if supervision.batch.offsets:
        return np.diff([*supervision.batch.offsets, width]).tolist()
    return [width] * rows if supervision.mask is None else [int(np.count_nonzero(row)) for row in supervision.mask]
