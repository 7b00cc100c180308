"""Installs the hooks that observe the real forward pass, and traces the passes that need it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.input_cloner import InputCloner
from trainguard.checks.layout.readers.attention import AttentionWatch
from trainguard.checks.monitor import Run
from trainguard.compat import models
from trainguard.core.facts.forward import IllegalView
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import module_paths
from trainguard.layout._listener import listening
from trainguard.runtime.batch_checks import NO_BATCH, BatchChecker
from trainguard.runtime.step_votes import StepVotes
from trainguard.tracing.forward import ForwardTrace

_UNTRACEABLE = (
    "the model uses torch.compile or nn.DataParallel, so only one eager dry run of each batch shape is checked"
)


class ForwardTracer:
    """A usual step calls none of its methods: `Guard` only sets `current` and `attention.active`."""

    def __init__(self, reporter: Reporter, run: Run, votes: StepVotes) -> None:
        self._reporter, self._run, self._votes = reporter, run, votes
        self.attention = AttentionWatch(run.dry_run.model, reporter.report.coverage, self.start_trace)
        custom_loss = reporter.setup.custom_loss
        self.cloner = InputCloner(custom_loss, reporter.emit) if custom_loss else None
        self.current: CollatedBatch | None = None
        """The batch that is in its forward pass."""
        self.trace: ForwardTrace | None = None
        self._installed = ExitStack()
        self._on_device = False

    def install(self, model: nn.Module, on_contract_fact: Callable[[Any], bool]) -> None:
        reporter, run = self._reporter, self._run
        self._on_device = not run.dry_run.on_host
        self._installed.enter_context(listening(on_contract_fact))
        run.traceable = not (models.is_compiled(model) or models.uses_data_parallel(model))
        if not run.traceable:
            reporter.skip(_UNTRACEABLE, IllegalView)
        elif reporter.wants(IllegalView) and not reporter.setup.generates:  # Generation runs one pass per token.
            self.attention.install()
        if self.cloner is not None:
            # A custom loss may call the wrapped or the unwrapped model. Inside a compiled one, no hook may run.
            for module in {model, models.unwrapped(model)} if run.traceable else {model}:
                if not isinstance(module, ScriptModule):  # It does not support hooks.
                    self.cloner.hook(module, self._installed)

    def uninstall(self) -> None:
        self._installed.close()
        with self._reporter.catch_internal("layout"):
            self.attention.remove()

    def start_trace(self) -> None:
        if self.trace is None and (collated := self.current) is not None:
            paths, candidates = module_paths(self._run.dry_run.model), collated.candidates or []
            batch = collated.batch or NO_BATCH
            self.trace = ForwardTrace(
                self._run.bounds, paths, batch, candidates, self._stop_if_fatal, on_device=self._on_device
            )
            self.trace.follow(collated.inputs)
            self.trace.start()

    def finish_trace(self, collated: CollatedBatch, checker: BatchChecker) -> None:
        """The traced pass of this batch has ended without an exception."""
        trace, self.trace = self.trace, None
        assert trace is not None
        trace.stop()
        if self.cloner is not None:
            self.cloner.end()
        trace.conclude()
        checker.learn(trace.views.reshapes, trace.views.attending, collated.batch or NO_BATCH)
        checker.has_compiled_parts |= trace.mode.met_compiled_code
        checker.plans.forget()

    def abort(self) -> None:
        if self.trace is not None:
            self.trace.stop()
        self.current, self.trace, self.attention.active = None, None, False
        if self.cloner is not None:
            self.cloner.end(report=False)

    def _stop_if_fatal(self, fact: Any) -> bool:
        reporter = self._reporter
        reporter.emit(fact)
        if reporter.pending.fatal and self.trace is not None and not self._votes.sync_is_pending:
            self._votes.sync.raise_without_sync()
        return bool(reporter.pending.fatal)
