"""In preflight, which runs only the first batch of a layout: runs those with another number of image tokens too.

Only the model knows how many features an image gives, so it is asked.
"""

from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from trainguard.compat.models import is_sharded
from trainguard.facts.batch import Batch
from trainguard.facts.labels import ImageFailure
from trainguard.inspection.source import causes, describe
from trainguard.monitors.base import Monitor
from trainguard.probes.sandbox import copy_to, device_of, has_weights, side_pass

# Most models take a fixed number of tokens for each pixel, and need one pass. Those that tile images could need many.
MOST_PASSES = 16


class Placeholders(Monitor):
    facts = (ImageFailure,)

    def setup(self) -> None:
        self._ids = [] if self.guard.live else list(self.guard.judge.setup.model.placeholder_ids)
        self._rates: set[Fraction] = set()

    def batch(self, inputs: Any, batch: Batch) -> None:
        if not self._ids or (ids := batch.columns.get("input_ids")) is None or ids.high is None:
            return
        if not (pixels := sum(prod(column.shape) for key, column in batch.columns.items() if "pixel_values" in key)):
            return
        rate = Fraction(int(np.isin(batch.array("input_ids"), self._ids).sum()), pixels)
        if rate in self._rates:
            return
        rehearsal = self.guard.rehearsal
        if len(self._rates) >= MOST_PASSES:
            self.guard.skip(f"only the first {MOST_PASSES} ratios of image tokens to pixels were run", ImageFailure)
            return
        self._rates.add(rate)
        if len(self._rates) == 1:
            return  # The first batch has had its pass.
        if is_sharded(rehearsal.model) or rehearsal.distributed:
            self.guard.skip("later batches are not run on the side in a distributed job", ImageFailure)
            return
        error = self._failure(inputs, fake=True)
        if error is not None and has_weights(rehearsal.model):
            error = self._failure(inputs, fake=False)
        if error is not None:
            self.guard.feed(ImageFailure(" ".join(map(describe, causes(error))), batch))

    def _failure(self, inputs: Any, *, fake: bool) -> Exception | None:
        rehearsal = self.guard.rehearsal
        model = rehearsal.model
        inputs = copy_to(inputs, device_of(model))
        try:
            with side_pass(model, *rehearsal.owners, fake=fake):
                rehearsal.loss(model, inputs)
        except Exception as error:
            return error
        return None
