"""Decides when each probe runs, and on which model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from trainguard.compat.models import is_sharded
from trainguard.engine.rule_set import RuleSet
from trainguard.facts.batch import Batch
from trainguard.facts.layout import LatentView, Leak, Scramble
from trainguard.findings import Skipped
from trainguard.inspection.source import describe
from trainguard.probes import leaks
from trainguard.probes.axes import probe_axes
from trainguard.probes.confinement import Unprobeable, confined
from trainguard.probes.probe_batch import ids_shape
from trainguard.probes.sandbox import has_weights
from trainguard.probes.tiny_model import tiny_model
from trainguard.probes.traced_pass import Rehearsal

PATIENCE = 32
"""How many batches a probe waits for one that has a second row, padding or a document border."""


class Probing:
    def __init__(self, rehearsal: Rehearsal, judge: RuleSet) -> None:
        self._rehearsal, self._judge = rehearsal, judge
        self._open = {kind for kind in leaks.KINDS if judge.wants(kind)}
        self._blamed: set[str] = set()
        self._batches = 0
        self.done = False

    def run(self, batch: Batch) -> Iterator[Any]:
        """Facts and `Skipped` entries. Called for each training batch until `done`."""
        self.done = True  # It stays so if a probe fails.
        self._batches += 1
        if self._batches == 1:
            yield from self._start(batch)
        if kinds := leaks.shown(batch, self._open):
            self._open -= kinds
            yield from self._probe(batch, kinds)
        self.done = not self._open or self._batches == PATIENCE
        if self.done:
            vars(self).pop("_subject", None)

    def _start(self, batch: Batch) -> Iterator[Any]:
        model = self._rehearsal.model
        if self._judge.wants(Scramble) or self._judge.wants(LatentView):
            try:
                with confined(model):
                    facts = probe_axes(model, batch, self._judge.setup)
            except Unprobeable as error:
                reason = f"the model cannot be probed ({error})"
                facts = [Skipped(rule, reason) for rule in self._judge.readers(Scramble)]
            yield from facts
            if self._judge.wants(Scramble) and any(isinstance(fact, Scramble) for fact in facts):
                self._open.clear()  # Scrambled axes leak in every direction.
        if ids_shape(batch) is None:
            yield from self._give_up(set(), "the batch has no input_ids of shape (rows, tokens)")
        elif self._open:
            self._open &= leaks.possible(batch, model)

    @cached_property
    def _subject(self) -> nn.Module | None:
        model = self._rehearsal.model
        return model if has_weights(model) and not is_sharded(model) else tiny_model(model)

    def _probe(self, batch: Batch, kinds: set[type[Leak]]) -> Iterator[Any]:
        rehearsal, subject = self._rehearsal, self._subject
        if subject is None:
            yield from self._give_up(kinds, "the model is sharded or has no weights, and no small twin can be built")
            return
        twin = subject is not rehearsal.model
        # Beside a sharded model, the loss may run a sharded teacher first, and wait for the other ranks in it.
        step = _call if twin and is_sharded(rehearsal.model) else rehearsal.loss
        try:
            found = leaks.probe_leaks(subject, step, batch, self._judge.setup, kinds, rehearsal.owners)
        except Exception as error:
            cause = str(error) if isinstance(error, Unprobeable) else describe(error)
            yield from self._give_up(kinds, f"{'a small twin of ' if twin else ''}the model cannot be probed ({cause})")
            return
        for leak in found:
            if leak.module not in self._blamed:
                self._blamed.add(leak.module)
                yield replace(leak, twin=twin)

    def _give_up(self, kinds: set[type[Leak]], reason: str) -> Iterator[Skipped]:
        unanswered, self._open = kinds | self._open, set()
        for rule in self._judge.readers(*filter(unanswered.__contains__, leaks.KINDS)):
            yield Skipped(rule, reason)


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    """A cache would hide document borders from the model, and a sharded run trains without one."""
    return model(**inputs, **({"use_cache": False} if getattr(model.config, "use_cache", False) else {}))
