"""Nearly all completions reach the length limit, which keeps the run from learning.

Why: `mask_truncated_completions` leaves a truncated completion out of the loss, so almost nothing is trained. And if
generation does not stop at the token that ends the policy's turn, every answer is followed by noise that is rewarded
with it.

The rule reports when at least 90% of the completions of the last 5 generation batches are truncated, or of a whole run
of 3 or 4 batches. It is a warning in the two cases above. It is a note if no reward has varied yet, which
`reward-constant` reports, or if under 45% were truncated in the first 5 batches. A warning becomes a note once the
share falls below 45%.

Example:
    GRPOConfig(max_completion_length=256, mask_truncated_completions=True)   # the model reasons for 2,000 tokens

Fix: raise `max_completion_length`, or add the end-of-turn token to the generation config's `eos_token_id`.

Quiet for: fixed-length generation whose rewards vary and which is not masked.
"""

from collections import deque
from dataclasses import dataclass, field

from trainguard.checks.labels.rules._tokens import describe_token, stop_ids
from trainguard.checks.rewards.facts import LastRound, Rollouts
from trainguard.checks.rewards.rules._rollouts import (
    MIN_ROUNDS,
    OPENING_ROUNDS,
    REWARD_FUNCTIONS,
    describe_limit,
    example,
)
from trainguard.core.findings import Finding, Severity
from trainguard.core.rule import Findings, Rule, Setup

MIN_TRUNCATED_SHARE, MAX_HEALTHY_SHARE = 0.9, 0.45
_LOCATION = "args.max_completion_length"


@dataclass
class TruncatedShares:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=OPENING_ROUNDS))
    opening: float | None = None
    rewards_have_varied: bool = False
    is_reported: bool = False
    """Unlike `once`, this keeps a usual round from building a finding or a withdrawal."""


RULE = Rule(__name__, __doc__, "warning", "note", state=TruncatedShares, needs=(REWARD_FUNCTIONS,))


def judge(rollouts: Rollouts, setup: Setup, shares: TruncatedShares) -> Findings:
    shares.recent.append(rollouts.truncated_share)
    shares.rewards_have_varied |= bool(rollouts.varying_groups) or not rollouts.comparable_groups
    if rollouts.round_number < OPENING_ROUNDS:
        return
    share = sum(shares.recent) / len(shares.recent)
    if rollouts.round_number == OPENING_ROUNDS:
        shares.opening = share
    if share >= MIN_TRUNCATED_SHARE and not shares.is_reported:
        yield from _diagnose(rollouts, setup, shares, share)
    elif share < MAX_HEALTHY_SHARE and shares.is_reported:
        shares.is_reported = False
        message = f"Completions are no longer truncated: by generation batch {rollouts.round_number}, most end in time"
        yield RULE.withdrawal(message, _LOCATION)


def judge_last(last: LastRound, setup: Setup, shares: TruncatedShares) -> Findings:
    share = sum(shares.recent) / len(shares.recent)
    if MIN_ROUNDS <= last.rollouts.round_number < OPENING_ROUNDS and share >= MIN_TRUNCATED_SHARE:
        yield from _diagnose(last.rollouts, setup, shares, share)


def _diagnose(rollouts: Rollouts, setup: Setup, shares: TruncatedShares, share: float) -> Findings:
    def finding(severity: Severity, conclusion: str, fix: str, detail: str = "") -> Finding:
        shares.is_reported = True
        return RULE.finding(
            severity,
            f"{conclusion}: {share:.0%} of the completions in the last {len(shares.recent)} generation batches "
            f"reached {describe_limit(rollouts)}{detail}. {example(rollouts)}",
            fix=fix,
            location=_LOCATION,
            evidence={"share": share, "limit": rollouts.sampling.limit},
        )

    if rollouts.round_number <= OPENING_ROUNDS and (stop := _ignored_stop_token(rollouts, setup)) is not None:
        token = describe_token(setup, stop)
        fix = f"Make {token} the tokenizer's eos_token, or add its id to the generation config's eos_token_id"
        yield finding("warning", f"Generation does not stop at {token}, the policy's end-of-turn token", fix)
    elif rollouts.sampling.masks_truncated:
        fix = "Raise max_completion_length, or set mask_truncated_completions to false"
        detail = ", and mask_truncated_completions leaves those out of the loss"
        yield finding("warning", "Almost nothing is trained, because completions are truncated", fix, detail)
    elif not shares.rewards_have_varied:
        yield finding("note", "The reward functions see almost only truncated answers", "Raise max_completion_length")
    elif shares.opening is not None and shares.opening < MAX_HEALTHY_SHARE:
        fix = "Check whether a reward favors long completions; report.html shows those with the highest rewards"
        yield finding("note", "The policy has learned not to stop", fix, f", up from {shares.opening:.0%} at first")


def _ignored_stop_token(rollouts: Rollouts, setup: Setup) -> int | None:
    """A stop token after which nearly every completion continues."""
    completions = rollouts.local_ids
    for stop in sorted(stop_ids(setup)):
        if sum(stop in ids[:-1] for ids in completions) >= max(MIN_TRUNCATED_SHARE * len(completions), 2):
            return stop
    return None
