"""Finds the cause of an exception that ended a step."""

from dataclasses import replace

from trainguard.batches.collate import CollatedBatch
from trainguard.compat.models import is_out_of_memory
from trainguard.core.facts.crash import Crash
from trainguard.core.facts.forward import IllegalView, IndexOutOfRange
from trainguard.core.findings import TrainGuardError
from trainguard.distributed.sync import RankSync
from trainguard.engine.reporter import Reporter
from trainguard.inspection.source import describe
from trainguard.runtime.batch_checks import BatchChecker
from trainguard.tracing.forward import ForwardTrace
from trainguard.tracing.kernel_errors import kernel_fault, was_reported
from trainguard.tracing.views import is_view_error, untraced_view


def diagnose(
    error: BaseException,
    reporter: Reporter,
    sync: RankSync,
    checker: BatchChecker,
    checked: CollatedBatch | None,
    trace: ForwardTrace | None,
) -> bool:
    """Raises the diagnosis if the settings allow that. Otherwise returns whether there is one.

    `checked` is the batch that was in its forward pass, if any was.
    """
    explained = True
    if isinstance(error, TrainGuardError):
        _adopt(error, reporter, sync)
    elif isinstance(error, Exception) and not is_out_of_memory(error):
        with reporter.catch_internal("batch"):
            if not (reporter.pending.fatal or is_view_error(error)) and (fault := kernel_fault(error)):
                reporter.emit(fault)
            elif trace is not None:
                explained = trace.explain(error)
            elif not reporter.pending.fatal:
                explained = _explain_untraced(error, reporter, checker, checked)
        sync.raise_without_sync(error)
    return explained or was_reported(error)


def _explain_untraced(
    error: Exception, reporter: Reporter, checker: BatchChecker, checked: CollatedBatch | None
) -> bool:
    """Looks for the cause in a traced dry run of the same batch. It must match the type of the exception."""
    view = is_view_error(error)
    kind = IllegalView if view else IndexOutOfRange if isinstance(error, IndexError) else None
    cause = None
    if checked is not None and checked.batch is not None and kind is not None:
        traced = checker.trace_in_dry_run(checked.inputs, checked.batch, [])
        cause = next((fact for fact in traced.facts + traced.of_exception if isinstance(fact, kind)), None)
    if cause is not None or view:
        reporter.emit(cause or untraced_view(error))
    elif checked is not None and checked.batch is not None:
        reporter.emit(Crash(describe(error), checked.batch))
    return cause is not None or view


def _adopt(error: TrainGuardError, reporter: Reporter, sync: RankSync) -> None:
    """Applies the run's settings to findings that a `layout` helper raised. Only those have no step or split."""
    settings = reporter.settings
    findings = [
        replace(finding, severity=settings.severity.get(finding.rule, finding.severity))
        for finding in error.findings
        if finding.step is None and finding.split is None and finding.rule not in settings.ignore
    ]
    if findings:
        reporter.add(findings)
        try:
            sync.raise_without_sync(error.__cause__)
        except TrainGuardError as placed:
            raise placed.with_traceback(error.__traceback__) from error.__cause__
