"""Summarizes what `verify` compared, and marks the report incomplete if that was too little."""

from math import inf

from trainguard.checks.saved.facts import Comparison, Reloaded
from trainguard.core.findings import Skipped, skip, summarise
from trainguard.core.wording import some
from trainguard.engine.reporter import Reporter
from trainguard.inspection.job import read_job
from trainguard.records.record import Record
from trainguard.render.text import counted
from trainguard.verification.folder import Folder
from trainguard.verification.loading import Loaded
from trainguard.verification.search import Choice, when


def not_compared(reporter: Reporter, fact_type: type, part: str, reason: str, *, is_needed: bool) -> None:
    """Without a part that is needed, the rules of that fact are not checked, and the verdict is not `pass`."""
    if not is_needed:
        reporter.emit(Skipped(part, reason))
    for rule in reporter.rules.readers(fact_type) if is_needed else ():
        skip(reporter.report, rule, f"{part} not compared: {reason}", incomplete=True)


def describe(reporter: Reporter, folder: Folder, loaded: Loaded, choice: Choice, also_compared: list[str]) -> None:
    report, fact, found = reporter.report, loaded.fact, choice.found
    kinds = {"adapter": f"an adapter on {fact.base}", "model": "a full model", "weights": "weights of a custom model"}
    merged = found is not None and found.comparison.merged
    summarise(report, "folder", f"{folder.path} ({'a merged model' if merged else kinds[fact.kind]})")
    if loaded.model is not None:
        report._data.job = read_job(loaded.model)
    if found is None:
        _describe_without_record(reporter, folder, choice)
        return
    record, compared = found.record, found.comparison
    is_elsewhere = found.is_source and not (compared.differs or found.run.wrote(folder.path))
    how = "; that run trained the weights that this folder has" * is_elsewhere
    summarise(report, "record", f"{found.path} ({_step(record)}, {when(record.time)}{how})")
    if findings := sorted(found.run.findings):
        where = f"that still stands, whatever the figures here show: see {found.run.folder / 'report.html'}"
        summarise(report, "training", f"the run had {some(findings, 6)}; {where}")
    examined = [counted(compared.tensors, "tensor"), *also_compared]
    if compared.distance is not None:
        report.coverage.rows = len(next(iter(found.model.inputs.values())))
        rows = counted(report.coverage.rows, "row")
        summarise(report, "outputs", _outputs_line(compared, rows, has_error=report.verdict == "fail"))
        examined.append(f"the outputs on {rows}")
    elif compared.no_outputs:
        reporter.emit(Skipped("outputs", compared.no_outputs))
    _list_gaps(reporter, compared)
    # Next to an error about the weights, "weights from" would read as a contradiction.
    ending = "weights from" if found.is_source and not compared.differs else "compared with"
    listed = " and ".join(filter(None, [", ".join(examined[:-1]), examined[-1]]))
    report._data.examined = f"{listed}; {ending} {_step(record)}"


def _describe_without_record(reporter: Reporter, folder: Folder, choice: Choice) -> None:
    report = reporter.report
    if choice.why_none:
        summarise(report, "record", "none matches this folder" if choice.is_undecided else choice.why_none)
    report._data.examined = f"the loading of {counted(len(folder.shapes), 'tensor')}; nothing was compared with a run"
    if choice.is_undecided:
        not_compared(reporter, Reloaded, "weights", choice.why_none, is_needed=True)
    else:
        reporter.emit(Skipped("outputs", "without a record, no weights, outputs or token ids are compared with a run"))


def _outputs_line(compared: Comparison, rows: str, *, has_error: bool) -> str:
    if compared.distance == inf:
        return "differ from the trained model's in shape, or are not finite"
    if compared.outputs_differ:
        result = "differ from the trained model's"
    elif compared.differs or has_error:
        result = "within tolerance on a few short rows, which does not rule out the error above"
    else:
        result = "match the trained model"
    tolerance = f"{compared.precision} tolerance {compared.tolerance:g}"
    return f"{result} (relative difference {compared.distance:.2g} on {rows}, {tolerance})"


def _list_gaps(reporter: Reporter, compared: Comparison) -> None:
    is_needed = not (compared.outputs_are_conclusive or compared.differs)
    if names := compared.uncompared:
        reason = f"the values of {counted(len(names), 'trained tensor')} ({some(names)})"
        if compared.unread:
            reason += f" may be in {some(compared.unread)}, which is damaged or needs --allow-pickle"
        elif compared.merged:
            reason += " after merging were not recorded; verify the adapter itself"
        else:
            reason += " are stored in a different layout, such as fused or quantized"
        not_compared(reporter, Reloaded, "weights", reason, is_needed=is_needed)
    elif not (compared.trained or compared.absent):
        not_compared(
            reporter, Reloaded, "weights", "none of the trained tensors was found in the folder", is_needed=is_needed
        )
    if compared.by_shape:
        reason = f"{counted(compared.by_shape, 'trained tensor')} were compared only by shape (quantised or sharded)"
        reporter.emit(Skipped("weights", reason))


def _step(record: Record) -> str:
    if record.best_step is not None and record.best_step != record.step:
        return f"step {record.best_step:,}, the best checkpoint of {record.step:,} steps"
    return "the end of the run" if record.weights_step is None else f"step {record.weights_step:,}"
