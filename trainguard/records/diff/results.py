"""Compares the losses and the evaluations, and tells a real gap from rounding."""

import re
from math import isclose, isfinite, nan
from statistics import fmean

from trainguard.core.differences import Curve
from trainguard.core.results.log import Measurement, Results, recent_losses
from trainguard.records.diff.settings import is_minor
from trainguard.records.diff.values import Found, changed_values
from trainguard.records.record import Record
from trainguard.records.sections import Evaluated

LOSS = "loss"
DRIFT = 0.05
"""An accelerator's kernels round differently from run to run. Training can grow that to this share of a result."""
_FIRST_STEPS = 3
_NO_RESULT = re.compile(r"(^|_)(runtime|per_second|time|epoch|mem_.*|num_tokens|num_input_tokens_seen|flos)$")


def compare(a: Record, b: Record, found: Found) -> None:
    if a.history is None or b.history is None:
        return
    step = parting_step(a, b)
    is_early = step is not None and step <= _FIRST_STEPS
    is_real = is_early or _is_exact(a, b) or any(not is_minor(each) for each in found)
    tolerance, first = _rounding(a, b) if is_real else DRIFT, len(found)
    for name, old, new in changed_values(figures(a, a.results()), figures(b, b.results())):
        if _differ(old, new, 0 if isinstance(old, int) else tolerance):
            found.add("results", name, old, new)
    if step is not None and (is_real or len(found) > first):
        found.add("results", f"loss at step {step}", *_shared_losses(a, b)[step], "the first that differs")


def parting_step(a: Record, b: Record) -> int | None:
    return next((step for step, pair in _shared_losses(a, b).items() if _differ(*pair, _rounding(a, b))), None)


def figures(record: Record, results: Results | None) -> dict[str, float]:
    """The results of the weights that the record describes."""
    if (history := record.history) is None:
        return {}
    found: dict[str, float] = {"steps": steps} if (steps := record.step or record.updates) else {}
    if record.best_step:
        found["best step"] = record.best_step
    if losses := _losses(record):
        step, final = losses[-1]
        last = recent_losses(losses, step) if isfinite(final) else []
        found["final training loss"] = fmean(last) if last and max(map(abs, last)) < 1e300 else nan
    found |= _latest_metrics(history.evaluations, record.best_step)
    return found | _counted(results.main if results else None)


def _counted(measurement: Measurement | None) -> dict[str, float]:
    if measurement is None or (score := measurement.score) is None:
        return {}
    found = {score.name: None if score.name == LOSS else score.value, f"baseline {score.name}": score.constant}
    return {f"{name} ({measurement.split})": float(value) for name, value in found.items() if value is not None}


def _of_all_splits(results: Results | None) -> dict[str, float]:
    """The other run's main result may be of another split."""
    current = map(results.current, results.splits) if results else ()
    return {name: value for each in current for name, value in _counted(each).items()}


def _latest_metrics(evaluations: list[Evaluated], best_step: int | None) -> dict[str, float]:
    """An evaluation replaces an earlier one of the same metrics as a whole, so that no figure of that one is left."""
    kept: list[tuple[int | None, dict[str, float]]] = []
    for each in evaluations:
        new = {name: float(value) for name, value in each.metrics.items() if not _NO_RESULT.search(name)}
        others = [(step, old) for step, old in kept if step == each.step or old.keys().isdisjoint(new)]
        if not best_step or each.step == best_step or all(old.keys().isdisjoint(new) for _, old in kept):
            kept = [*others, (each.step, new)]
    return {name: value for _, metrics in kept for name, value in metrics.items()}


def side_by_side(a: Record, b: Record) -> dict[str, tuple[float | None, float | None]]:
    """A figure that trainguard has counted is left out if both runs have logged the same."""
    first, second = a.results(), b.results()
    old, new = figures(a, first), figures(b, second)
    names = [*(old | new)]
    old, new = _of_all_splits(first) | old, _of_all_splits(second) | new

    def is_logged(name: str) -> bool:
        metric, _, split = name.removesuffix(")").partition(" (")
        logged = f"{split}_{metric.lower()}"
        return all(isclose(each.get(name, nan), each.get(logged, nan), rel_tol=1e-6) for each in (old, new))

    return {name: (old.get(name), new.get(name)) for name in names if not is_logged(name)}


def curves(record: Record) -> dict[str, Curve]:
    if (history := record.history) is None:
        return {}
    found = {LOSS: _losses(record)}
    for each in history.evaluations:
        for name, value in each.metrics.items():
            if each.step is not None and not _NO_RESULT.search(name):
                found.setdefault(name, []).append((each.step, value))
    found["learning rate"] = list(history.rates)
    found["gradient norm"] = [(step, norm) for step, _, norm in history.losses if norm is not None]
    return {name: sorted(dict(points).items()) for name, points in found.items() if points}


def _losses(record: Record) -> Curve:
    return [(step, loss) for step, loss, _ in (record.history.losses if record.history else ()) if loss is not None]


def _shared_losses(a: Record, b: Record) -> dict[int, tuple[float, float]]:
    old, new = dict(_losses(a)), dict(_losses(b))
    return {step: (old[step], new[step]) for step in sorted(old) if step in new}


def _is_exact(a: Record, b: Record) -> bool:
    """Only on a CPU does a run repeat itself."""
    return all(each.run is not None and each.run.device == "cpu" for each in (a, b))


def _rounding(a: Record, b: Record) -> float:
    is_fine = all(each.model is not None and each.model.precision == "float32" for each in (a, b))
    return (1e-5 if is_fine else 1e-3) if _is_exact(a, b) else 2e-3


def _differ(a: float, b: float, tolerance: float) -> bool:
    """Near zero, the tolerance is absolute."""
    if not (isfinite(a) and isfinite(b)):
        return isfinite(a) != isfinite(b)
    return not isclose(a, b, rel_tol=tolerance, abs_tol=tolerance / 2)
