"""The length limit cuts the answer in a real share of rows.

Why: a cut answer loses its ending and its stop token, so the model learns to run on. TRL drops a row whose answer
lies wholly beyond the limit, and the run silently trains on less data than it was given.

Example:
    max_length: 256   # the prompts alone have about 250 tokens

Fix:
    max_length: 1024   # the finding gives the limit that keeps 99% of the answers whole

Quiet for: plain text, which has no answers, and packing that carries the rest of a row over (`wrapped`, `bfd_split`).
It needs the rows before TRL cuts them, so it is skipped for a stream and for a trainer that is already built.

Reports: https://github.com/huggingface/trl/issues/3927, https://github.com/huggingface/trl/issues/6668
"""

from trainguard.facts.data import Truncation
from trainguard.rules.protocol import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "error")

# Healthy recipes truncate a few long rows to save memory.
CUT_SHARE = 0.05
# Beyond this, most of the data that the job names adds nothing to the loss.
LOST_SHARE = 0.5


def judge(cut: Truncation, setup: Setup) -> Findings:
    share = cut.cut / cut.rows
    if share < CUT_SHARE:
        return
    lost = f"; {cut.lost:,} lose all of it, and teach no answer" if cut.lost else ""
    yield RULE.finding(
        "error" if cut.lost > LOST_SHARE * cut.rows else "warning",
        f"max_length {cut.limit:,} cuts the answer in {cut.cut:,} of {cut.rows:,} rows ({share:.0%}){lost}",
        fix=f"set max_length to {cut.enough}, which keeps 99% of the answers whole, or shorten or remove the long rows",
        evidence={
            "share": share,
            "cut": cut.cut,
            "lost": cut.lost,
            "limit": cut.limit,
            "limit_for_99_percent": cut.enough,
            "source_rows": list(cut.examples),
        },
    )
