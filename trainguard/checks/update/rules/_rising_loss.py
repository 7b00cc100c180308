"""What `loss-spike` and `loss-diverged` share: both look for a loss that stays well above an earlier level."""

from collections.abc import Collection

from trainguard.checks.update.rules._causes import KnownCause

MIN_RELATIVE_RISE = 0.25


def margin(level: float, min_rise: float) -> float:
    """By how much a loss must exceed `level` to count as a rise. `min_rise` covers the drift of a loss near zero."""
    return max(MIN_RELATIVE_RISE * abs(level), min_rise)


def describe_rise(conclusion: str, earlier: str, recent: Collection[float]) -> str:
    return f"{conclusion}: it {earlier}, and has been at least {min(recent):.3g} for the last {len(recent)} steps"


def with_cause(message: str, known: KnownCause | None) -> str:
    return f"{message}. Likely cause: {known.cause}" if known else message
