"""Decides on which batch the reshape probe and each leak probe run.

Each probe runs once, and each rank probes alone. One fault often leaks in several ways, so a module is reported only
for the first rule that fires. The reshape probe uses text alone if it cannot run the batch's images or audio, or if
patches of several rows share an axis, as in Qwen2.5-VL. It then does not see the encoder.
"""

from contextlib import nullcontext
from typing import Any

from trainguard.checks.layout.facts.axes import LatentView, MixedAxes
from trainguard.checks.layout.facts.leaks import Leak
from trainguard.checks.layout.readers import leaks
from trainguard.checks.layout.readers.arguments import why_not_callable
from trainguard.checks.layout.readers.axes import probe_axes
from trainguard.checks.layout.readers.probe_batch import ids_shape
from trainguard.checks.monitor import DONE, ModelCall, Monitor
from trainguard.compat.models import has_weights
from trainguard.core.catalogue import error_that_may_break_a_pass
from trainguard.core.facts.batch import Batch
from trainguard.core.wording import fix_first
from trainguard.inspection.batch import batch_facts
from trainguard.isolation.dry_run import Unavailable, UserCodeError
from trainguard.isolation.sequel import Sequel
from trainguard.layout._listener import listening
from trainguard.probes.model_dry_run import Subject

MAX_BATCHES = 32
"""For how many batches of a live run a probe waits for a second row, padding or a document boundary."""
_NEEDED = "the second row, padding or document boundary that this check needs"
_Sequel = Sequel[Subject, leaks.Outcomes] | None


class ProbeMonitor(Monitor):
    facts = (MixedAxes, LatentView, *leaks.KINDS)

    def prepare(self) -> None:
        self._pending = {kind for kind in leaks.KINDS if self.wants(kind)}
        self._reported_modules: set[str] = set()
        self._batches = 0
        self._may_await_call, self._awaits_call = self.live and self.trainer is None, False
        """In a custom loop, only its call of the model may show which argument each part of a batch is."""

    def called(self, call: ModelCall) -> None:
        if self._awaits_call and self.reporter.split == "train":
            self._awaits_call = False
            self.batch(call.arguments, batch_facts(call.arguments))
            if not self._batches:
                self._skip_all("an id in the loop's first call of the model may be out of range")
            self._skip_pending(f"the loop's first call of the model lacks {_NEEDED}")

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self._awaits_call:
            self.close()
        elif self._may_await_call:
            self._may_await_call = False
            self._awaits_call = why_not_callable(self.run.dry_run.model, batch.columns) is not None
            if self._awaits_call:
                return None
        if self._batches and not self._pending:
            return DONE
        kinds = leaks.testable(batch, self._pending)
        will_probe = kinds or not self._batches
        if will_probe and any(each.kind in ("token", "token type") for each in self.run.bounds.candidates(batch)):
            return None  # Wait for a batch whose ids are all in range.
        self._batches += 1
        if kinds or self._batches == 1:
            with listening(self.reporter.would_stop):
                sequel, dry_run = self._leaks_as_sequel(inputs, batch, kinds), self.run.dry_run
                if self._batches == 1:
                    with nullcontext() if sequel is None else dry_run.followed_by(sequel, *dry_run.smallest_faithful):
                        self._first_batch(batch)
                if kinds := kinds & self._pending:
                    self._pending -= kinds
                    self._probe_leaks(inputs, batch, kinds, sequel)
        if self._batches == MAX_BATCHES and self.live:
            self._skip_pending(f"none of the first {MAX_BATCHES} batches has {_NEEDED}")
        return None if self._pending else DONE

    def close(self) -> None:
        if self._awaits_call:
            self._skip_all("trainguard did not see the loop call the model, and cannot infer the call from its batches")
        elif not self._batches:
            known = self.reporter.report._accounts.no_input or self._known_cause()
            self._skip_all(known or "no training batch could be used for this check")

    def _leaks_as_sequel(self, inputs: Any, batch: Batch, kinds: set[type[Leak]]) -> _Sequel:
        """On the first batch, the leak probes can follow the reshape probe in its process."""
        model = self.run.dry_run.model
        if self._batches > 1 or not kinds or not has_weights(model):  # Without weights, they run on different models.
            return None
        kinds = (kinds & leaks.possible(batch, model)) - leaks.hidden_by_kernels(batch, model)
        experiment = leaks.experiment_for(inputs, batch, self.setup, kinds) if kinds else None
        return None if experiment is None else Sequel(experiment)

    def _first_batch(self, batch: Batch) -> None:
        try:
            wanted = self.wants(MixedAxes, LatentView)
            for fact in probe_axes(self.run.dry_run, batch, self.setup) if wanted else ():
                self.emit(fact)
                if isinstance(fact, MixedAxes) and self.wants(MixedAxes):
                    self._skip_pending("a reshape mixes the axes, which causes leaks of every kind")
            self.reporter.checked(MixedAxes)
        except Unavailable as reason:
            self.skip(self._not_probed(reason), MixedAxes)
        if ids_shape(batch) is None:
            self._skip_pending("the batch has no input_ids of shape (rows, tokens)")
        elif self._pending:
            self._pending &= leaks.possible(batch, self.run.dry_run.model)

    def _probe_leaks(self, inputs: Any, batch: Batch, kinds: set[type[Leak]], sequel: _Sequel) -> None:
        if unknown := kinds & leaks.hidden_by_kernels(batch, self.run.dry_run.model):
            self.skip("a library has replaced the attention layers with code that runs only on a GPU", *unknown)
        if not (kinds := kinds - unknown):
            return
        try:
            outcomes = leaks.probe_leaks(self.run.dry_run, inputs, batch, self.setup, kinds, sequel)
        except Unavailable as reason:
            self._pending |= kinds
            self._skip_pending(self._not_probed(reason))
            return
        self.reporter.checked(*outcomes)
        for leak in filter(None, outcomes.values()):
            if leak.module not in self._reported_modules:
                self._reported_modules.add(leak.module)
                self.emit(leak)

    def _skip_all(self, reason: str) -> None:
        self._awaits_call, self._batches = False, 1
        self.skip(reason, MixedAxes)
        self._skip_pending(reason)

    def _skip_pending(self, reason: str) -> None:
        pending, self._pending = self._pending, set()
        self.skip(reason, *(kind for kind in leaks.KINDS if kind in pending))

    def _not_probed(self, reason: Unavailable) -> str:
        if not isinstance(reason, UserCodeError):
            return f"the model cannot be tested in a dry run ({reason})"
        differs = f"the model failed on a test batch that trainguard made, which differs from yours ({reason})"
        return self._known_cause() or differs

    def _known_cause(self) -> str:
        rule = error_that_may_break_a_pass(each for each in self.reporter.report.findings if each.split == "train")
        return fix_first(rule) if rule else ""
