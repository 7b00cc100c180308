"""`trainguard.diff`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.core.differences import ComparedRun, RunDiff
from trainguard.core.wording import some
from trainguard.engine.bad_input import BadInput
from trainguard.records import diff as records
from trainguard.records.diff import data, results
from trainguard.records.diff.finding import Located, two_runs
from trainguard.records.record import FINAL, Record
from trainguard.records.sections import RunInfo
from trainguard.render.text import command_line


def diff(a: str | os.PathLike[str] | None = None, b: str | os.PathLike[str] | None = None) -> RunDiff:
    """What differs between two guarded runs, the most telling first. Without arguments, between the last two.

    Each is an output folder, a checkpoint, a saved model, or a run's folder in `.trainguard/`. Raises `ValueError` if a
    run cannot be found or its record cannot be read.
    """
    try:
        return compare_runs(*(None if each is None else Path(each) for each in (a, b)))
    except BadInput as problem:
        raise ValueError(str(problem)) from None


def compare_runs(a: Path | None, b: Path | None) -> RunDiff:
    """Raises `BadInput`."""
    try:
        first, second, notes = two_runs(a, b)
    except OSError as error:
        raise BadInput("run", f"cannot be read: {error.strerror or error}", str(error.filename or ".")) from None
    reports = first.run.report, second.run.report
    one, other = _completed("A", first, reports[0], notes), _completed("B", second, reports[1], notes)
    old, new = first.run.findings, second.run.findings
    for side, rules in (("A", old - new), ("B", new - old)) if all(reports) else ():
        notes += [f"only {side} had {some(sorted(rules), 6)}"] if rules else []
    differences, step = records.diff(one, other), results.parting_step(one, other)
    if step is not None and not any(each.section == "results" for each in differences):
        notes.append("the results are no further apart than rounding on an accelerator explains")
        step = None
    names = (each.name.rpartition(" ") for each in differences if each.is_digest)
    if splits := [split for split, _, part in names if part in ("targets", "labels", "content") and " " not in split]:
        notes.append(f"the losses on {' and '.join(splits)} do not show which model is better, as the targets differ")
    shown = _shown(first, one), _shown(second, other)
    if differences and all(each.section == "results" for each in differences):
        notes += filter(None, [data.sample_note(one, other)])
        if shown[0].command != shown[1].command:
            notes += [f"command of {side}: {run.command}" for side, run in zip("AB", shown, strict=True)]
    return RunDiff(
        *shown,
        differences,
        results.side_by_side(one, other),
        step,
        {part: _reason(sides) for part, sides in records.not_compared(one, other).items()},
        notes,
    )


def _completed(side: str, located: Located, report: dict[str, Any], notes: list[str]) -> Record:
    """The record, with what only the run's report tells."""
    record = located.record
    versions, parts = report.get("versions"), report.get("parts")
    if record.run is None and isinstance(versions, dict):
        record = replace(record, run=RunInfo(versions={name: str(value) for name, value in versions.items()}))
    starts = [part.get("resumed_at") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    if resumes := [step for step in starts if type(step) is int and 0 < step <= (record.step or record.updates or 0)]:
        notes.append(f"{side} was resumed from step {resumes[-1]:,}; its settings are those after the resume")
        record = replace(record, model=record.model and replace(record.model, start_weights={}))
    if not (located.run.folder / FINAL).exists():
        state = located.run.stop or "has not finished"
        notes.append(f"{side} {state}; it is compared as it was at step {record.weights_step or 0:,}")
    return record


def _shown(located: Located, record: Record) -> ComparedRun:
    output = located.run.output or next(reversed(located.run.saved), None) or (record.run and record.run.output_dir)
    command = command_line(*record.run.command) if record.run and record.run.command else None
    step = record.step or record.updates
    return ComparedRun(
        located.run.folder, str(output) if output else None, record.time, step, command, results.curves(record)
    )


def _reason(sides: list[str]) -> str:
    if not sides:
        return "the runs recorded different rows"
    return "neither run recorded it" if len(sides) == 2 else f"{sides[0]} did not record it"
