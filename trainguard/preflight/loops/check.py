"""Checks a hand-written loop from its first call of the model, and from the loader that fed that call.

How the loop uses its other loaders is not seen. So a finding there is an error only for a batch that cannot be built,
or for an out-of-range input id where a single model gets its columns by name.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.data.facts import Overlap
from trainguard.checks.labels.facts import Alignment, MisplacedColumn, WorkerBatch
from trainguard.checks.monitor import ModelCall
from trainguard.checks.run.facts.evaluation import EvalFailure
from trainguard.checks.run.facts.memory import MemoryNeed
from trainguard.compat.script_mode.progress import remove_bars
from trainguard.compat.torch_.loader import unsharded
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass, IndexOutOfRange
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import Report, skip
from trainguard.distributed.group import Ranks
from trainguard.engine.reporter import Reporter
from trainguard.inspection.job import read_job
from trainguard.inspection.setup import read_loop_setup
from trainguard.preflight.loops.route import Route
from trainguard.preflight.loops.search import FoundLoop
from trainguard.preflight.plan import begin_plan, leave_uncounted
from trainguard.preflight.scan.passes import PassCheck
from trainguard.preflight.scan.splits import Split, scan_splits
from trainguard.preflight.trainer import open_check
from trainguard.runtime.guard import Guard

# These break evaluation however the loop runs it. Others may not: the labels may never reach the model.
_CERTAIN_IN_EVALUATION = (
    "batch-build-failed",
    "token-id-out-of-range",
    "position-out-of-range",
    "token-type-out-of-range",
)


def check_loop(known: Reporter, loop: FoundLoop, max_rows: int | None) -> Report:
    """In this process, for a loop that will not train. It adds to what is already known about the job."""
    with known.catch_internal("all"), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        remove_bars()
        guard = _guard(Reporter(known.settings, known.report), loop)
        reporter = guard.reporter
        with reporter.catch_internal("all"), closing(guard.monitors):
            open_check(guard)
            _compare_arguments(guard, loop)
            if loop.route is not None:
                _scan_loaders(guard, loop, max_rows)
            elif loop.loader is not None:
                scan_splits([_split("train", loop.loader, _nothing)], guard, max_rows)
            else:
                _judge_call(guard, loop)
        with reporter.catch_internal(MemoryNeed):
            begin_plan(reporter, loop.run.model)
            leave_uncounted(reporter, "a check stops a custom loop at its first call of the model")
        _list_unseen(reporter, loop)
        reporter.close(ended=True)
    return known.report


def _guard(reporter: Reporter, loop: FoundLoop) -> Guard:
    setup = read_loop_setup(loop.run, loop.tokenizer, loop.loader, loop.place)
    job = read_job(loop.run.model, _dataset(loop.loader))
    reporter.set_job(replace(setup, job=job, custom_loss=None if loop.read_loss else loop.place))
    guard = Guard(reporter, Ranks(alone=True), loop.run)
    given = loop.route.places if loop.route else [name for name, value in loop.arguments.items() if _has_rows(value)]
    options = {name: value for name, value in loop.arguments.items() if name not in given}

    def loss(model: nn.Module, inputs: Mapping[str, Any]) -> Any:
        arguments = {**options, **inputs}
        in_order = loop.positional if arguments.keys() >= set(loop.positional) else ()
        output = model(*[arguments.pop(name) for name in in_order], **arguments)
        if loop.read_loss is None or reporter.split != "train":
            return output
        if (value := loop.read_loss(output)) is None:
            raise ValueError(f"the model returns no loss for {', '.join(inputs)}, and {loop.place} trains on it")
        return value

    guard.run.dry_run.loop_loss = loss
    return guard


def _compare_arguments(guard: Guard, loop: FoundLoop) -> None:
    reporter = guard.reporter
    if loop.route is None and reporter.setup.model.stock:
        reporter.leave_to_run("the batch that the model's arguments come from is unknown", MisplacedColumn)
    with reporter.at(None, "train"):
        guard.monitors.send("called", ModelCall(loop.batch, loop.arguments, None, loop.place))


def _scan_loaders(guard: Guard, loop: FoundLoop, max_rows: int | None) -> None:
    reporter, route = guard.reporter, loop.route
    assert route is not None
    arguments = None if route.is_whole else route.arguments
    loaders = [part for part in loop.prepared if isinstance(part, DataLoader)]
    others = [each for each in loaders if each is not loop.loader and _dataset(each) is not _dataset(loop.loader)]
    names = ["eval"] if len(others) == 1 else [f"eval_{number}" for number in range(1, len(others) + 1)]
    splits = [_split(name, loader, arguments) for name, loader in zip(names, others, strict=True)]
    scan_splits([_split("train", loop.loader, arguments), *splits], guard, max_rows)
    _downgrade_evaluation_errors(reporter, loop, route, names)
    if not others:
        reporter.skip("no evaluation dataloader is prepared before the first step, so none was read", Overlap)


def _downgrade_evaluation_errors(reporter: Reporter, loop: FoundLoop, route: Route, names: list[str]) -> None:
    """The loop's evaluation code was never run, so errors in these splits are not certain, and become warnings."""
    is_alone = sum(isinstance(part, nn.Module) for part in loop.prepared) <= 1
    kept = {
        *reporter.settings.severity,
        *(_CERTAIN_IN_EVALUATION if is_alone and route.keeps_names else _CERTAIN_IN_EVALUATION[:1]),
    }
    for number, finding in enumerate(findings := reporter.report.findings):
        if finding.severity == "error" and finding.split in names and finding.rule not in kept:
            doubt = "if the loop passes these batches to the model in the same way as training batches"
            findings[number] = replace(finding, severity="warning", message=f"{finding.message} ({doubt})")


def _judge_call(guard: Guard, loop: FoundLoop) -> None:
    reporter = guard.reporter
    with reporter.at(None, "train"):
        collated = LoaderTap(None).claim({name: value for name, value in loop.arguments.items() if _has_rows(value)})
        passes = PassCheck(guard, None)
        passes.add(collated.inputs, guard.checker.check(collated), is_real=True)
        passes.conclude()
    reason = (
        f"only the call at {loop.place} was checked, as its arguments are not an unmodified batch from a prepared or "
        "watched dataloader; `trainguard run` checks every batch"
    )
    reporter.skip(reason, Batch, IndexOutOfRange, Supervision, FailedPass, Overlap)


def _list_unseen(reporter: Reporter, loop: FoundLoop) -> None:
    reporter.skip("the loop's evaluation code is not run in a check", EvalFailure)
    if getattr(loop.loader, "num_workers", 0) > 1 and isinstance(
        _dataset(loop.loader), torch.utils.data.IterableDataset
    ):
        reporter.skip("the iterable dataset was read in one process, without dataloader workers", WorkerBatch)
    if loop.read_loss is None:
        report, rules = reporter.report, reporter.rules.readers(Alignment)
        report.skipped[:] = [entry for entry in report.skipped if entry.rule not in rules]
        reason = f"the loop may use a custom loss, and the code after {loop.place} was not run"
        reporter.skip(reason, Supervision, *([Alignment] if reporter.setup.model.causal else []))
        if "labels" not in loop.arguments and "label-out-of-range" not in reporter.settings.ignore:
            skip(report, "label-out-of-range", reason)


def _split(name: str, loader: Any, arguments: Any) -> Split:
    return Split(name, _dataset(loader), lambda: loader, arguments)


def _dataset(loader: Any) -> Any:
    return unsharded(loader.dataset) if isinstance(loader, DataLoader) else None


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor | Mapping | list | tuple)


def _nothing(batch: Any) -> dict[str, Any]:
    """For a loader that raised before the loop called the model, so that its arguments are unknown."""
    return {}
