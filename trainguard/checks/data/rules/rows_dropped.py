"""The trainer's filter drops at least 5% of the rows.

Why: TRL drops a pair for a reward model if either side is longer than `max_length`, and drops other rows if no answer
token is within that length. Only a progress bar shows it, and the run trains on the short rows alone.

Example:
    RewardConfig(max_length=512)   # most answers are longer

Fix: raise `max_length`; the finding gives the value that keeps 99% of the rows.

Quiet for: packing, and an incomplete last batch. It is not reported after `answers-truncated` or `chat-role-unknown`,
which name the cause. During training, it is detected only if the dataset's Arrow table still has the dropped rows.
"""

from trainguard.checks.data.facts import DroppedRows
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    otherwise="the trainer drops no rows",
    suppressed_by=("answers-truncated", "chat-role-unknown"),
    commands=("check",),
)

MIN_DROPPED_SHARE = 0.05


def judge(fact: DroppedRows, setup: Setup) -> Findings:
    if not fact.dropped or (share := fact.dropped / fact.rows) < MIN_DROPPED_SHARE:
        return
    cause, fix = (
        "none of their tokens is in the loss",
        "Make sure that each row has an answer which the chat template renders",
    )
    if 2 * fact.too_long >= fact.dropped:
        cause = f"they are too long for max_length {fact.limit:,}"
        fix = f"Set max_length to {fact.enough}, which keeps 99% of the rows" if fact.enough else "Raise max_length"
    yield RULE.warning(
        f"The trainer drops {fact.dropped:,} of {fact.rows:,} rows ({share:.0%}), because {cause}",
        fix=fix,
        evidence={"rows": fact.rows, "dropped": fact.dropped, "limit": fact.limit, "source_rows": list(fact.examples)},
    )
