"""Decides when each probe of the model runs, and reads its attention heads."""

from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from trainguard.checks.layout.facts import Heads, LatentView, Leak, Scramble
from trainguard.checks.layout.readers import leaks
from trainguard.checks.layout.readers.arguments import why_not_callable
from trainguard.checks.layout.readers.axes import probe_axes
from trainguard.checks.layout.readers.heads import read_heads
from trainguard.checks.monitor import DONE, ModelCall, Monitor
from trainguard.compat.torch_.tensor_parallel import planned_size
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.crash import Crash
from trainguard.inspection.batch import batch_facts
from trainguard.isolation.dry_run import Unavailable, UserCodeError
from trainguard.layout._listener import listening
from trainguard.probes.probe_batch import ids_shape
from trainguard.probes.traced_pass import trace_in_dry_run

PATIENCE = 32
"""How many batches a probe waits for one that has a second row, padding or a document border."""
# Most models take a fixed number of tokens for each pixel, and need one pass. Those that tile images could need many.
MOST_PASSES = 16
_PLACEHOLDER_RULE = "image-token-mismatch"


class HeadMonitor(Monitor):
    facts = (Heads,)

    def start(self) -> None:
        model = self.run.dry_run.model
        for heads in read_heads(model, planned_size(model, getattr(self.trainer, "args", self.run.accelerator))):
            self.emit(heads)
        self.reporter.not_applicable("no module of the model declares attention heads", Heads)

    preflight = start


class ProbeMonitor(Monitor):
    facts = (Scramble, LatentView, *leaks.KINDS)

    def prepare(self) -> None:
        self._open = {kind for kind in leaks.KINDS if self.wants(kind)}
        self._blamed: set[str] = set()
        self._batches = 0
        self._may_await_call, self._awaits_call = self.live and self.trainer is None, False
        """Only the loop's own call shows under which names the model gets the parts of its batches."""

    def called(self, call: ModelCall) -> None:
        if self._awaits_call and self.reporter.split == "train":
            self._awaits_call = False
            self.batch(call.arguments, batch_facts(call.arguments))
            if not self._batches:
                self._skip_all("an id in the loop's first call of the model may be out of range")
            self._give_up(set(), "the loop's first call of the model lacks the rows, padding or borders to show it")

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self._awaits_call:
            self.close()
        elif self._may_await_call:
            self._may_await_call = False
            self._awaits_call = why_not_callable(self.run.dry_run.model, batch.columns) is not None
            if self._awaits_call:
                return None
        if self._batches and not self._open:
            return DONE
        kinds = leaks.shown(batch, self._open)
        will_probe = kinds or not self._batches
        if will_probe and any(each.kind in ("token", "token type") for each in self.run.bounds.candidates(batch)):
            return None  # Another batch will do, in which no id may be out of range.
        self._batches += 1
        if kinds or self._batches == 1:
            with listening(self.reporter.would_stop):
                if self._batches == 1:
                    self._begin(batch)
                if kinds := kinds & self._open:
                    self._open -= kinds
                    self._probe(inputs, batch, kinds)
        if self._batches == PATIENCE and self.live:
            self._give_up(set(), f"none of the first {PATIENCE} batches has the rows, padding or borders to show it")
        return None if self._open else DONE

    def close(self) -> None:
        if self._awaits_call:
            self._skip_all("trainguard did not see the loop call the model, and cannot tell how from its batches")
        elif self._batches:
            self.reporter.not_applicable("no batch has the rows, padding or borders to show it", *self._open)

    def _begin(self, batch: Batch) -> None:
        try:
            for fact in probe_axes(self.run.dry_run, batch, self.setup) if self.wants(Scramble, LatentView) else ():
                self.emit(fact)
                if isinstance(fact, Scramble) and self.wants(Scramble):
                    self._give_up(set(), "axes that a reshape mixes leak in every direction")
            self.reporter.checked(Scramble)
        except Unavailable as reason:
            self.skip(_not_probed(reason), Scramble)
        if ids_shape(batch) is None:
            self._give_up(set(), "the batch has no input_ids of shape (rows, tokens)")
        elif self._open:
            possible = leaks.possible(batch, self.run.dry_run.model)
            self.reporter.not_applicable("the batches mark no padding or borders for the model", *self._open - possible)
            self._open &= possible

    def _probe(self, inputs: Any, batch: Batch, kinds: set[type[Leak]]) -> None:
        if unknown := kinds & leaks.left_to_kernels(batch, self.run.dry_run.model):
            self.skip("a library has replaced the attention layers with code that runs only on a GPU", *unknown)
        if not (kinds := kinds - unknown):
            return
        try:
            outcomes = leaks.probe_leaks(self.run.dry_run, inputs, batch, self.setup, kinds)
        except Unavailable as reason:
            self._give_up(kinds, _not_probed(reason))
            return
        self.reporter.checked(*outcomes)
        self.reporter.not_applicable("no output of this model is to be kept from such inputs", *kinds)
        for leak in filter(None, outcomes.values()):
            if leak.module not in self._blamed:
                self._blamed.add(leak.module)
                self.emit(leak)

    def _skip_all(self, reason: str) -> None:
        self._awaits_call, self._batches = False, 1
        self.skip(reason, Scramble)
        self._give_up(set(), reason)

    def _give_up(self, kinds: set[type[Leak]], reason: str) -> None:
        unanswered, self._open = kinds | self._open, set()
        self.skip(reason, *filter(unanswered.__contains__, leaks.KINDS))


def _not_probed(reason: Unavailable) -> str:
    if isinstance(reason, UserCodeError):
        return f"trainguard could not run the model on the probe's own batch, which differs from yours ({reason})"
    return f"the model cannot be probed ({reason})"


class PlaceholderMonitor(Monitor):
    """In preflight, which runs only the first batch of a layout: runs those with another number of image tokens too.

    Only the model knows how many features an image gives, so it is asked.
    """

    facts = (Crash,)

    def prepare(self) -> None:
        self._ids = list(self.setup.model.placeholder_ids)
        self._rates: set[Fraction] = set()
        self.reporter.not_applicable("the batches hold no images beside text", _PLACEHOLDER_RULE)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if not self._ids:
            return DONE
        ids = batch.columns.get("input_ids")
        pixels = sum(prod(column.shape) for key, column in batch.columns.items() if "pixel_values" in key)
        if ids is None or ids.high is None or not pixels:
            return DONE if self.live and batch.number >= PATIENCE else None
        self.reporter.checked(_PLACEHOLDER_RULE)
        if self.live:  # The real pass shows it.
            return DONE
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
