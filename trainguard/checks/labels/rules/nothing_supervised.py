"""Rows have no target, so they teach nothing.

Why: when every label is -100, the loss is NaN or zero, Trainer logs it as 0.0, and the run ends as if it had worked.
The usual causes are a length limit that cuts the answer off, and a response marker that is never found. No target in
the whole data set is an error, unless your own model or loss may have other terms. None in the opening batches, or in a
real share of rows, is a warning.

Example:
    labels = ([-100] * len(prompt) + answer)[:max_length]   # the prompt alone is longer

Fix: raise the limit, shorten the prompts from the left, or filter such rows out. Check that the marker tokenizes the
same inside a text as on its own.

Quiet for: a stray row, MLM on short rows, blank rows, and losses that use no labels. Under sequence parallelism a
rank's stretch of a row may be all prompt, so there it warns only when no rank has any target in the opening batches.

Reports: https://github.com/huggingface/trl/issues/6548, https://github.com/unslothai/unsloth/pull/11333
"""

from dataclasses import dataclass

import numpy as np

from trainguard.checks.data.facts import LabelColumn
from trainguard.checks.labels.facts import AllDataSeen, NoTargetYet
from trainguard.checks.labels.rules._tokens import spell, without_targets
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import MAX_ROWS
from trainguard.core.remedies import remedy
from trainguard.core.rule import Findings, Rule, Setup

# With one stray row in twenty, this many in a row happen once in 160,000 runs.
OPENING_ROWS = 4
# Where no other rank tells of the rest of the rows, half of the stretches may be prompt: once in 65,000 runs.
OPENING_STRETCHES = 16
# MLM at 15% leaves this many tokens all unchosen once in 30,000 runs.
OPENING_TOKENS = 64
# A real share: one that is above a twentieth by three standard deviations, and more than a handful of rows.
STRAY_SHARE, FEWEST_ROWS = 0.05, 4
# A row of special tokens alone, as a blank line gives, has nothing to teach.
BLANK_TOKENS = 2

_FIX = "raise the length limit so that answers survive, check that the answer's marker is found, or filter such rows"


@dataclass
class Tally:
    rows: int = 0
    empty: int = 0
    tokens: int = 0
    examples: tuple[int, ...] = ()
    ending: str = ""
    told: bool = False


RULE = Rule(__name__, __doc__, "error", "warning", state=Tally)
_NO_ROWS = RULE.not_applicable("the loss has no targets of its kind")


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if supervision.trained is None:
        yield without_targets(RULE, supervision)
        return
    per_token = supervision.kind in ("causal", "tokens")
    counted = supervision.real.sum(axis=1) > BLANK_TOKENS if per_token else np.ones(len(supervision.trained), bool)
    empty = counted & ~supervision.trained.any(axis=1)
    tally.rows += int(np.count_nonzero(counted))
    if not np.count_nonzero(empty) or (supervision.cut and supervision.trained.any()):
        return
    tally.empty += int(empty.sum())
    tally.tokens += int(supervision.real[empty].sum()) if per_token else 0
    tally.examples = (tally.examples + supervision.rows(empty))[:MAX_ROWS]
    if not tally.ending and per_token and supervision.ids is not None:
        row = int(empty.argmax())
        tally.ending = f"; the first ends in {spell(setup, supervision.ids[row][supervision.real[row]][-8:])}"

    by_chance = supervision.kind == "tokens"
    opening = tally.empty == tally.rows >= OPENING_ROWS and (not by_chance or tally.tokens >= OPENING_TOKENS)
    expected = STRAY_SHARE * tally.rows
    common = supervision.kind in ("causal", "seq2seq") and tally.empty >= max(FEWEST_ROWS, expected + 3 * expected**0.5)
    if (opening or common) and not supervision.cut:
        yield from _warn_once(tally, setup)


def judge_cut(cut: NoTargetYet, setup: Setup, tally: Tally) -> Findings:
    if not tally.rows:
        yield _NO_ROWS
    elif tally.empty == tally.rows >= (OPENING_ROWS if cut.ranks > 1 else OPENING_STRETCHES):
        yield from _warn_once(tally, setup)


def _warn_once(tally: Tally, setup: Setup) -> Findings:
    if not tally.told:
        tally.told = True
        message = (
            f"{tally.empty} of the first {tally.rows} rows have no target: all their labels are -100{tally.ending}"
        )
        yield RULE.warning(
            message,
            fix=remedy(setup, "roles", _FIX),
            rows=tally.examples,
            evidence={"rows": tally.rows, "empty": tally.empty},
        )


def judge_column(column: LabelColumn, setup: Setup, tally: Tally) -> Findings:
    """The collated sample must agree, since a collator or a loss may put the column aside."""
    if not tally.rows:
        yield _NO_ROWS
    elif tally.empty and (column.empty == column.rows or column.empty > STRAY_SHARE * column.rows):
        yield RULE.finding(
            "error" if column.empty == column.rows and tally.empty == tally.rows and setup.library_pass else "warning",
            f"{column.empty:,} of {column.rows:,} rows have no target: all their labels are -100{tally.ending}",
            fix=remedy(setup, "roles", _FIX),
            rows=column.examples,
            evidence={"rows": column.rows, "empty": column.empty},
        )


def judge_all(end: AllDataSeen, setup: Setup, tally: Tally) -> Findings:
    if not tally.rows:
        yield _NO_ROWS
    elif tally.empty == tally.rows:
        message = f"none of the {tally.rows} rows has a target, so the run learns nothing{tally.ending}"
        evidence = {"rows": tally.rows, "empty": tally.empty}
        yield RULE.finding(
            "error" if setup.library_pass else "warning",
            message,
            fix=remedy(setup, "roles", _FIX),
            rows=tally.examples,
            evidence=evidence,
        )
