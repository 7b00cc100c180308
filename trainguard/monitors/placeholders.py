"""In preflight, which runs only the first batch of a layout: runs those with another number of image tokens too.

Only the model knows how many features an image gives, so it is asked.
"""

from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from trainguard.facts.batch import Batch
from trainguard.facts.forward import Crash
from trainguard.monitors.base import DONE, Monitor
from trainguard.probes.traced_pass import trace_in_dry_run

# Most models take a fixed number of tokens for each pixel, and need one pass. Those that tile images could need many.
MOST_PASSES = 16


class PlaceholderMonitor(Monitor):
    facts = (Crash,)

    def prepare(self) -> None:
        self._ids = [] if self.live else list(self.setup.model.placeholder_ids)
        self._rates: set[Fraction] = set()

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if not self._ids:
            return DONE
        ids = batch.columns.get("input_ids")
        pixels = sum(prod(column.shape) for key, column in batch.columns.items() if "pixel_values" in key)
        if ids is None or ids.high is None or not pixels:
            return None
        rate = Fraction(int(np.isin(batch.array("input_ids"), self._ids).sum()), pixels)
        if rate not in self._rates and len(self._rates) >= MOST_PASSES:
            self.skip(f"only the first {MOST_PASSES} ratios of image tokens to pixels were run", Crash)
            return DONE
        if self._rates and rate not in self._rates:  # The first batch has had its pass.
            traced = trace_in_dry_run(self.run.dry_run, self.setup, self.run.bounds, inputs, batch, [])
            for fact in traced.of_exception:
                self.emit(fact)
        self._rates.add(rate)
        return None
