"""Explains a kernel error that made the device unusable, such as a device-side assert. Uses only data on the CPU."""

from collections import deque

import torch

from trainguard.checks.monitor import Run
from trainguard.compat.torch_.host import is_on_host
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass, IndexOutOfRange
from trainguard.engine.errors import is_device_fault
from trainguard.engine.reporter import Reporter
from trainguard.inspection.source import causes, describe
from trainguard.probes.traced_pass import trace_in_dry_run

MAX_RECENT_BATCHES = 256


def device_fault(error: BaseException | None, model: torch.nn.Module) -> str | None:
    """The device's error, if it is unusable. cuBLAS reports that with other messages, so the device is also tested."""
    if text := next(filter(is_device_fault, map(describe, causes(error))), None):
        return text
    try:
        for device in {parameter.device for parameter in model.parameters() if not is_on_host(parameter)}:
            torch.zeros(1, device=device)
    except RuntimeError as late:
        return describe(late) if is_device_fault(describe(late)) else None
    return None


def explain(fault: str, reporter: Reporter, run: Run, batch: Batch, passes: deque[tuple[int, ...]]) -> None:
    """`batch` is the latest. `passes` has the rows of each batch since the last update, as errors surface late."""
    if any(
        f.severity == "error" and (f.step, f.split) == (reporter.step, reporter.split) for f in reporter.report.findings
    ):
        return  # With `on_error="warn"`, the run continues into the failure that an earlier error predicted.
    if batch.columns and reporter.wants(IndexOutOfRange):
        with reporter.catch_internal(IndexOutOfRange):
            if (index := _bad_index(reporter, run, batch)) is not None and reporter.rules.judge(index, reporter.setup):
                reporter.emit(index)
                return
    rows = tuple(dict.fromkeys(row for each in passes for row in each))
    shapes = {key: column.shape for key, column in batch.columns.items()}
    ranges = {
        key: (int(batch.array(key).min()), column.high)
        for key, column in batch.columns.items()
        if column.high is not None
    }
    reporter.emit(FailedPass(fault, None, rows, False, shapes, ranges))


def _bad_index(reporter: Reporter, run: Run, batch: Batch) -> IndexOutOfRange | None:
    inputs = {
        key: value if is_on_host(value) else torch.zeros(value.shape, dtype=value.dtype, device="cpu")
        for key, value in batch.values.items()
    }
    traced = trace_in_dry_run(run.dry_run, reporter.setup, run.bounds, inputs, batch, [])
    return next((f for f in traced.facts if isinstance(f, IndexOutOfRange) and f.proven), None)
