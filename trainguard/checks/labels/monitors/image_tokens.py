"""In preflight, runs one batch for each ratio of image tokens to pixels.

Preflight otherwise runs only the first batch of each layout. Only the model knows how many features an image gives,
so a mismatch with the image tokens can be found only by running it.
"""

from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from trainguard.checks.monitor import DONE, Monitor
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.crash import Crash
from trainguard.probes.traced_pass import trace_in_dry_run

MAX_BATCHES_WITHOUT_IMAGES = 32
"""A live run stops looking for a batch with images after this many."""
MAX_RATIOS = 16
"""Most models have a fixed number of tokens per pixel, and need one pass. Those that tile images could need many."""
_RULE = "image-token-mismatch"


class ImageTokenMonitor(Monitor):
    facts = (Crash,)

    def prepare(self) -> None:
        self._ids = list(self.setup.model.placeholder_ids)
        self._ratios: set[Fraction] = set()

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if not self._ids:
            return DONE
        ids = batch.columns.get("input_ids")
        pixels = sum(prod(column.shape) for key, column in batch.columns.items() if "pixel_values" in key)
        if ids is None or ids.high is None or not pixels:
            return DONE if self.live and batch.number >= MAX_BATCHES_WITHOUT_IMAGES else None
        self.reporter.checked(_RULE)
        if self.live:  # A mismatch makes the real forward pass raise.
            return DONE
        ratio = Fraction(int(np.isin(batch.array("input_ids"), self._ids).sum()), pixels)
        if ratio not in self._ratios and len(self._ratios) >= MAX_RATIOS:
            self.skip(f"only the first {MAX_RATIOS} ratios of image tokens to pixels were run", Crash)
            return DONE
        if self._ratios and ratio not in self._ratios:  # Preflight has already run the first batch.
            traced = trace_in_dry_run(self.run.dry_run, self.setup, self.run.bounds, inputs, batch, [])
            for fact in traced.of_exception:
                self.emit(fact)
        self._ratios.add(ratio)
        return None
