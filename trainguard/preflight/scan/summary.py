"""The figures of one split: rows, tokens, lengths, and the shares that are trained, padding and at the limit."""

from collections import Counter
from typing import Any

import numpy as np

from trainguard.core.facts.batch import Batch
from trainguard.inspection.arrow import ArrowScan
from trainguard.inspection.supervision import trained_tokens

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_HISTOGRAM_BINS = 32


class SplitStats:
    def __init__(self) -> None:
        self.rows = self._slots = self._real = 0
        self._trained: int | None = None
        self._lengths: Counter[int] = Counter()
        self._masks_prompts = False

    @property
    def trains_prompts(self) -> bool:
        return bool(self._trained) and not self._masks_prompts

    def add(self, batch: Batch) -> None:
        """Count a representative batch, not a batch of outlier rows."""
        if (ids := batch.columns.get("input_ids")) is None or len(ids.shape) < 2 or ids.high is None:
            return
        mask = batch.columns.get("attention_mask")
        if mask is not None and mask.shape == ids.shape:
            lengths = np.count_nonzero(batch.mask("attention_mask"), axis=-1).ravel()
        else:
            lengths = np.full(int(np.prod(ids.shape[:-1])), ids.shape[-1])
        self._slots += int(np.prod(ids.shape))
        self._real += int(lengths.sum())
        self._lengths.update((np.diff([*batch.offsets, ids.shape[-1]]) if batch.offsets else lengths).tolist())
        for key in ("labels", "completion_mask"):
            if (trained := trained_tokens(batch, key)) is not None and trained.shape == ids.shape:
                self._trained = (self._trained or 0) + int(np.count_nonzero(trained))
                self._masks_prompts = self._masks_prompts or _follows_masked_text(batch, trained)
                break

    def summary(self, scan: ArrowScan | None, limit: int | None) -> dict[str, Any]:
        """With a `scan`, counts and lengths are of all rows, and the shares are of the batches that were added."""
        lengths = self._lengths if scan is None else {size: n for size, n in enumerate(scan.lengths) if n}
        summary: dict[str, Any] = {"rows": self.rows if scan is None else scan.rows, "collated_rows": self.rows}
        if not lengths or not self._real:
            return summary
        sizes, counts = np.array(sorted(lengths.items()), np.int64).T
        ranks = np.maximum(np.ceil(np.array(list(_PERCENTILES.values())) / 100 * counts.sum()), 1)
        heights, edges = np.histogram(sizes, _HISTOGRAM_BINS, (0, max(sizes[-1], limit or 0)), weights=counts)
        return summary | {
            "tokens": self._real if scan is None else scan.tokens,
            "lengths": dict(zip(_PERCENTILES, sizes[np.searchsorted(counts.cumsum(), ranks)].tolist(), strict=True)),
            "histogram": {"edges": edges.tolist(), "rows": heights.tolist()},
            "limit": limit,
            "trained": None if self._trained is None else self._trained / self._real,
            "padding": 1 - self._real / self._slots,
            "truncated": None if limit is None else float(counts[sizes >= limit].sum() / counts.sum()),
        }


def _follows_masked_text(batch: Batch, trained: np.ndarray) -> bool:
    """Whether a trained token comes after a masked one. Padding and the first token of a document do not count."""
    masked = ~trained[..., 1:-1]
    for key, part in (("attention_mask", slice(None, -2)), ("position_ids", slice(1, -1))):
        if (column := batch.columns.get(key)) is not None and column.shape == trained.shape:
            masked &= batch.mask(key)[..., part]
    return bool((masked & trained[..., 2:]).any())
