"""Decides what each run shows."""

from sweeps.cases.outcome import Json, Outcome

MISSES = ("false alarm", "no gain shown", "not named", "invalid", "crashed")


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
    return "quiet" if all(shows_gain(report.get("results") or {}) for _, report in outcome.reports) else "no gain shown"


def shows_gain(results: Json) -> bool:
    """Whether the trained model beats the base, or the constant if there is no figure for the base."""
    trained, other = results.get("trained"), results.get("baseline" if results.get("base") is None else "base")
    if trained is None or other is None:
        return False
    return trained < other if results["metric"] == "loss" else trained > other


def figures(results: Json) -> str:
    """Every number at the top level."""
    numbers = [f"{key} {value:.3g}" for key, value in results.items() if isinstance(value, int | float)]
    return f"{results['metric']}: {', '.join(numbers)}" if results.get("metric") else "no results"


def describe(name: str, outcome: Outcome, shuffled: bool) -> str:
    """One line, and one more for each alarm and report."""
    line = f"{name:28} {status(outcome, shuffled):13} {outcome.seconds:4.0f} s  {outcome.crash or outcome.measure}"
    shown = [f"{source}: {figures(report.get('results') or {})}" for source, report in outcome.reports]
    return "\n    ".join([line, *outcome.alarms(), *shown])
