"""The trainer's own filter discards a real share of the rows.

Why: TRL drops a pair for a reward model if either side is longer than `max_length`, and other rows if no answer is left
within it. Only a progress bar tells, and the run trains on the short rows alone.

Example:
    RewardConfig(max_length=512)   # most answers are longer

Fix: raise `max_length`; the finding gives the value that keeps 99% of the rows.

Quiet for: under a twentieth of the rows, packing, and a last short batch. Where `answers-truncated` has named the
limit, this adds nothing. Live, it shows only while the data set still has the dropped rows in its table.
"""

from trainguard.checks.data.facts import DroppedRows
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", suppressed_by=("answers-truncated", "chat-role-unknown"), commands=("check",))

SHARE = 0.05


def judge(fact: DroppedRows, setup: Setup) -> Findings:
    if not fact.dropped or (share := fact.dropped / fact.rows) < SHARE:
        return
    cause, fix = "none of their tokens is in the loss", "see that each row has an answer which the template prints"
    if 2 * fact.too_long >= fact.dropped:
        cause = f"they are too long for max_length {fact.limit:,}"
        fix = f"set max_length to {fact.enough}, which keeps 99% of the rows" if fact.enough else "raise max_length"
    yield RULE.warning(
        f"the trainer drops {fact.dropped:,} of {fact.rows:,} rows ({share:.0%}), as {cause}",
        fix=fix,
        evidence={"rows": fact.rows, "dropped": fact.dropped, "limit": fact.limit, "source_rows": list(fact.examples)},
    )
