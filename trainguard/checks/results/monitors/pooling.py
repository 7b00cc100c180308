"""Adds up what the ranks have counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trainguard.checks.results.readers.inputs import Inputs
from trainguard.core.results.counts import Counts


@dataclass(frozen=True)
class Share:
    """One rank's part of a measurement."""

    counts: Counts | None = None
    loss: float | None = None
    losses: tuple[float, ...] = ()
    inputs: Inputs = ""
    fingerprint: tuple[int, ...] = ()
    """Sums over an evaluation's rows, which tell its set from others."""


def pooled(shares: Sequence[Share]) -> Share:
    """Ranks that have all read the same rows count once."""
    if all(share == shares[0] for share in shares[1:]):
        return shares[0]
    counts = [share.counts for share in shares if share.counts is not None]
    same = [each for each in counts if each.task == counts[0].task]
    losses = [share.loss for share in shares if share.loss is not None]
    return Share(
        sum(same[1:], same[0]) if same else None,
        fmean(losses) if losses else None,
        tuple(map(fmean, zip(*(share.losses for share in shares), strict=False))),
        shares[0].inputs if len({share.inputs for share in shares}) == 1 else "",
        tuple(map(sum, zip(*(share.fingerprint for share in shares), strict=False))),
    )
