"""Rows have no target, so nothing is learned from them.

Why: when every label is -100, the loss is NaN or zero, Trainer logs it as 0.0, and the run ends as if it had worked.
The usual causes are truncation that removes the answer, and a response marker that is never found. No target in the
whole dataset is an error, or a warning if a custom model, loss or training step may add other loss terms. It is also a
warning if none of the first 4 rows has a target (for token-level labels, they must total 64 tokens), or if at least 4
rows have none and their share is above 5% by three standard deviations. `trainguard check` also counts a stored
`labels` column, and warns above 5%.

Example:
    labels = ([-100] * len(prompt) + answer)[:max_length]   # the prompt alone is longer

Fix: raise `max_length`, truncate the prompts from the left, or filter out such rows. Check that the response marker
has the same tokens inside a text as it has alone.

Quiet for: an occasional row; MLM on short rows; rows of at most 2 tokens; losses that use no labels. Under sequence
parallelism a rank's shard may be all prompt, so the rule warns only if no rank has a target in the first 4 rows (16 if
only one rank is seen).

Reports: https://github.com/huggingface/trl/issues/6548, https://github.com/unslothai/unsloth/pull/11333
"""

from dataclasses import dataclass

import numpy as np

from trainguard.checks.data.facts import LabelColumn
from trainguard.checks.labels.facts import AllDataSeen, NoTargetYet
from trainguard.checks.labels.rules._tokens import NO_SUCH_TARGETS, quote, without_targets
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import MAX_ROWS, Finding
from trainguard.core.remedies import remedy
from trainguard.core.rule import Findings, Rule, Setup

# If one row in twenty is empty, this many in a row occur once in 160,000 runs.
MIN_FIRST_ROWS = 4
# If no other rank reports on the rest of the rows, half of the shards may be all prompt: once in 65,000 runs.
MIN_FIRST_SHARDS = 16
# MLM at 15% selects none of this many tokens once in 30,000 runs.
MIN_FIRST_TOKENS = 64
# The share of empty rows must be above the tolerated one by three standard deviations.
TOLERATED_SHARE, MIN_EMPTY_ROWS = 0.05, 4
# A blank line gives a row of special tokens only, which is not expected to have a target.
MAX_BLANK_ROW_TOKENS = 2

_FIX = "Raise max_length so that answers are kept, check that the response marker is found, or filter out such rows"


@dataclass
class Tally:
    rows: int = 0
    empty: int = 0
    tokens: int = 0
    examples: tuple[int, ...] = ()
    ending: str = ""


RULE = Rule(__name__, __doc__, "error", "warning", state=Tally, once=True)
_NO_ROWS = RULE.not_applicable(NO_SUCH_TARGETS)


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if supervision.trained is None:
        yield without_targets(RULE, supervision)
        return
    per_token = supervision.kind in ("causal", "tokens")
    counted = (
        supervision.real.sum(axis=1) > MAX_BLANK_ROW_TOKENS if per_token else np.ones(len(supervision.trained), bool)
    )
    empty = counted & ~supervision.trained.any(axis=1)
    tally.rows += int(np.count_nonzero(counted))
    if not np.count_nonzero(empty) or (supervision.cut and supervision.trained.any()):
        return
    tally.empty += int(empty.sum())
    tally.tokens += int(supervision.real[empty].sum()) if per_token else 0
    tally.examples = (tally.examples + supervision.rows(empty))[:MAX_ROWS]
    if not tally.ending and per_token and supervision.ids is not None:
        row = int(empty.argmax())
        tally.ending = f". The first of them ends in {quote(setup, supervision.ids[row][supervision.real[row]][-8:])}"

    may_be_mlm = supervision.kind == "tokens"
    all_empty = tally.empty == tally.rows >= MIN_FIRST_ROWS and (not may_be_mlm or tally.tokens >= MIN_FIRST_TOKENS)
    expected = TOLERATED_SHARE * tally.rows
    common = supervision.kind in ("causal", "seq2seq") and tally.empty >= max(
        MIN_EMPTY_ROWS, expected + 3 * expected**0.5
    )
    if (all_empty or common) and not supervision.cut:
        yield _warning(tally, setup)


def judge_shards(cut: NoTargetYet, setup: Setup, tally: Tally) -> Findings:
    if not tally.rows:
        yield _NO_ROWS
    elif tally.empty == tally.rows >= (MIN_FIRST_ROWS if cut.ranks > 1 else MIN_FIRST_SHARDS):
        yield _warning(tally, setup)


def _warning(tally: Tally, setup: Setup) -> Finding:
    return RULE.warning(
        f"Rows have no target, so nothing is learned from them: all labels are -100 in {tally.empty} of the first "
        f"{tally.rows} rows{tally.ending}",
        fix=remedy(setup, "roles", _FIX),
        rows=tally.examples,
        evidence={"rows": tally.rows, "empty": tally.empty},
    )


def judge_column(column: LabelColumn, setup: Setup, tally: Tally) -> Findings:
    """The collated sample must agree, since a collator or a loss may not use the column."""
    if not tally.rows:
        yield _NO_ROWS
    elif tally.empty and (column.empty == column.rows or column.empty > TOLERATED_SHARE * column.rows):
        yield RULE.finding(
            "error" if column.empty == column.rows and tally.empty == tally.rows and setup.library_pass else "warning",
            f"Rows have no target, so nothing is learned from them: all labels are -100 in {column.empty:,} of "
            f"{column.rows:,} rows{tally.ending}",
            fix=remedy(setup, "roles", _FIX),
            rows=column.examples,
            evidence={"rows": column.rows, "empty": column.empty},
        )


def judge_all(end: AllDataSeen, setup: Setup, tally: Tally) -> Findings:
    if not tally.rows:
        yield _NO_ROWS
    elif tally.empty == tally.rows:
        message = f"The dataset has no target, so the run learns nothing: all labels are -100 in all {tally.rows} rows"
        evidence = {"rows": tally.rows, "empty": tally.empty}
        yield RULE.finding(
            "error" if setup.library_pass else "warning",
            message + tally.ending,
            fix=remedy(setup, "roles", _FIX),
            rows=tally.examples,
            evidence=evidence,
        )
