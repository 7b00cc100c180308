"""Decides what each run shows."""

from collections.abc import Iterator
from typing import Any

from sweeps.cases.outcome import Outcome

MISSES = ("false alarm", "no gain shown", "not named", "invalid", "crashed")
# In `results`, a figure is a mapping that has the model's value under one key and a baseline's under another.
TRAINED = ("trained", "model", "value")
BASELINES = ("base", "constant", "baseline")
LOWER_IS_BETTER = ("loss", "error", "mse")


def status(outcome: Outcome, shuffled: bool) -> str:
    if outcome.crash:
        return "crashed"
    if shuffled:
        return "unjudged" if not outcome.reports else "named" if outcome.fired() else "not named"
    if outcome.measure and not outcome.measure.learned:
        return "invalid"
    if not outcome.reports:
        return "valid"
    if outcome.alarms():
        return "false alarm"
    return "quiet" if any(better for _, better in figures(outcome)) else "no gain shown"


def figures(outcome: Outcome) -> list[tuple[str, bool]]:
    """Each figure of the reports that stands beside a baseline, and whether the model is the better one."""
    return [found for source, report in outcome.reports for found in _figures(source, report.get("results"))]


def _figures(path: str, node: Any) -> Iterator[tuple[str, bool]]:
    if isinstance(node, dict):
        for ours in TRAINED:
            for theirs in BASELINES:
                yield from _pairs(f"{path} {node.get('name', '')}".strip(), node.get(ours), theirs, node.get(theirs))
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _figures(f"{path}.{key}", child)


def _pairs(path: str, ours: Any, baseline: str, theirs: Any) -> Iterator[tuple[str, bool]]:
    if isinstance(ours, float) and isinstance(theirs, float):
        better = ours < theirs if any(word in path for word in LOWER_IS_BETTER) else ours > theirs
        yield f"{path} {ours:.3f}, {baseline} {theirs:.3f}", better
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours:
            yield from _pairs(f"{path}.{key}", ours[key], baseline, theirs.get(key))


def describe(name: str, outcome: Outcome, shuffled: bool) -> str:
    """One line, and one more for each alarm and figure."""
    line = f"{name:28} {status(outcome, shuffled):13} {outcome.seconds:4.0f} s  {outcome.crash or outcome.measure}"
    return "\n    ".join([line, *outcome.alarms(), *(text for text, _ in figures(outcome))])
