"""Nearly all completions run into the length limit, and that keeps the run from learning.

Why: with `mask_truncated_completions` a cut completion is left out of the loss, so nothing is left. Where generation
does not stop at the token with which the policy ends its turn, every answer is followed by noise that is paid for too.

Example:
    GRPOConfig(max_completion_length=256, mask_truncated_completions=True)   # the model reasons for 2,000 tokens

Fix: raise `max_completion_length`, or add the token that ends a turn to the generation config's `eos_token_id`.

Quiet for: generation of a fixed length whose rewards vary and which is not masked. Where cut completions all get the
same reward, `reward-constant` is the warning, and this is a note. So is a policy that has learned to run on.
"""

from collections import deque
from dataclasses import dataclass, field

from trainguard.checks.labels.rules._tokens import describe_token, stop_ids
from trainguard.checks.rewards.facts import LastRound, Rollouts
from trainguard.checks.rewards.rules._rounds import FEWEST_ROUNDS, OPENING_ROUNDS, cut_at, example
from trainguard.core.findings import Finding, Severity
from trainguard.core.rule import Findings, Rule, Setup

NEARLY_ALL = 0.9
_LOCATION = "args.max_completion_length"


@dataclass
class Shares:
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=OPENING_ROUNDS))
    opening: float | None = None
    has_varied: bool = False
    told: bool = False


RULE = Rule(__name__, __doc__, "warning", "note", state=Shares)


def judge(rollouts: Rollouts, setup: Setup, shares: Shares) -> Findings:
    shares.latest.append(rollouts.truncated)
    shares.has_varied |= bool(rollouts.varying) or not rollouts.judged
    share = sum(shares.latest) / len(shares.latest)
    if rollouts.number == OPENING_ROUNDS:
        shares.opening = share
    if shares.told and share < NEARLY_ALL / 2:
        shares.told = False
        yield RULE.withdrawal(f"nearly all completions were cut, but by round {rollouts.number} most end", _LOCATION)
    elif rollouts.number >= OPENING_ROUNDS and share >= NEARLY_ALL and not shares.told:
        yield from _diagnose(rollouts, setup, shares, share)


def judge_last(last: LastRound, setup: Setup, shares: Shares) -> Findings:
    share = sum(shares.latest) / len(shares.latest)
    if FEWEST_ROUNDS <= last.rollouts.number < OPENING_ROUNDS and share >= NEARLY_ALL:
        yield from _diagnose(last.rollouts, setup, shares, share)


def _diagnose(rollouts: Rollouts, setup: Setup, shares: Shares, share: float) -> Findings:
    def finding(severity: Severity, cause: str, fix: str) -> Finding:
        shares.told = True
        return RULE.finding(
            severity,
            f"in the last {len(shares.latest)} rounds {share:.0%} of the completions ran into {cut_at(rollouts)}"
            f"{cause}. One is {example(rollouts)}",
            fix=fix,
            location=_LOCATION,
            evidence={"share": share, "limit": rollouts.sampling.limit},
        )

    if rollouts.number <= OPENING_ROUNDS and (stop := _passed_stop(rollouts, setup)) is not None:
        cause = f", as generation does not stop at {describe_token(setup, stop)}, with which the policy ends its turn"
        yield finding("warning", cause, "make that token the tokenizer's eos_token, or add it to eos_token_id")
    elif rollouts.sampling.masks_truncated:
        cause = ", and mask_truncated_completions leaves those out of the loss, so next to nothing is trained"
        yield finding("warning", cause, "raise max_completion_length, or set mask_truncated_completions to false")
    elif not shares.has_varied:
        yield finding("note", ", so no reward has seen a finished answer", "raise max_completion_length")
    elif shares.opening is not None and shares.opening < NEARLY_ALL / 2:
        cause = f", against {shares.opening:.0%} at first, so the policy has learned to run on"
        yield finding("note", cause, "see in the report's best-paid completions whether a reward pays for length")


def _passed_stop(rollouts: Rollouts, setup: Setup) -> int | None:
    """A stop token that nearly every completion goes on after."""
    completions = rollouts.own_ids
    for stop in sorted(stop_ids(setup)):
        if sum(stop in ids[:-1] for ids in completions) >= max(NEARLY_ALL * len(completions), 2):
            return stop
    return None
