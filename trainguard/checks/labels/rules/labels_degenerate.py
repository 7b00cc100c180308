"""The labels cannot teach the task.

Why: if a parsing bug loses the labels, every row or token has the same class, and the model learns to always predict
it. If the loss's `ignore_index` is a real class, that class is never trained. In both cases the loss falls as in a
healthy run. A single class is reported after 512 shuffled rows, or after the whole dataset if that has 32 rows or more.
For TRL's SFT, DPO, KTO and reward trainers, the rule also reads the first 20,000 rows. It warns if 10% of them have no
assistant turn or an empty answer, or if 50% are preference pairs that another pair reverses (at least 4 rows in each
case). It also warns if 8 or more KTO labels are all the same. KTO labels that are strings, such as "false", are an
error.

Example:
    tag = cells[-1] if len(cells) > 1 else "O"   # split on spaces, in a file with tabs

Fix: count the classes in the prepared dataset, shuffle it before you take a subset, and leave `ignore_index` at -100.

Quiet for: class imbalance; a few bad rows; data sorted by class; multiple choice with the correct choice first; a
padding tag that a token classifier's loss ignores.
"""

from collections import Counter
from dataclasses import dataclass, field

from trainguard.checks.data.facts import Examples
from trainguard.checks.labels.facts import AllDataSeen, ClassNames
from trainguard.checks.update.facts.losses import IgnoredClass
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import MAX_ROWS
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import some

# A class with a share of 2% is absent from this many shuffled rows once in 30,000 runs.
MIN_SHUFFLED_ROWS, MIN_ROWS = 512, 32
MIN_FAULTY_ROWS, MIN_KTO_ROWS = 4, 8
# The share of rows from which each fault is reported. Raters disagree about some pairs in healthy data too.
_ROW_FAULTS = {
    "unanswered": (
        0.1,
        "Conversations have no assistant turn, so they train no answer",
        "Add the answers as messages with the role 'assistant'",
    ),
    "empty": (
        0.1,
        "Rows have an empty answer, which trains the model to say nothing",
        "Fill in those answers, or filter out the rows",
    ),
    "contradicted": (
        0.5,
        "Preference pairs cancel out, because another pair prefers the opposite answer",
        "Keep one preference for each pair, and check that no preprocessing step swaps chosen and rejected",
    ),
}


@dataclass
class Tally:
    rows: int = 0
    classes: Counter[int] = field(default_factory=Counter)
    is_decided: bool = False


RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "error",
    state=Tally,
    otherwise="there are no class labels, conversations or preference pairs to check",
)
_NO_CLASS_LABELS = RULE.not_applicable(RULE.otherwise)


def judge_examples(examples: Examples, setup: Setup, tally: Tally) -> Findings:
    labels = examples.labels or {}
    if texts := sorted(label for label in labels if isinstance(label, str)):
        yield RULE.error(
            f"The labels are strings, but the trainer needs booleans: {some(list(map(repr, texts)))}",
            fix="Store the label column as true and false without quotes, since bool('false') is True",
            location="label",
            evidence={"labels": texts[:MAX_ROWS]},
        )
    elif len(kinds := set(map(bool, labels))) == 1 and sum(labels.values()) >= MIN_KTO_ROWS:
        yield RULE.warning(
            f"There is no preference to learn: all {sum(labels.values()):,} answers are labelled "
            f"{'' if True in kinds else 'un'}desirable ({some(sorted(labels, key=str, reverse=True))})",
            fix="Include both true and false in the label column. Every number except 0 counts as true",
            location="label",
        )
    for name, (share, fault, fix) in _ROW_FAULTS.items():
        if len(rows := getattr(examples, name)) >= max(MIN_FAULTY_ROWS, share * examples.rows):
            message = f"{fault}: {len(rows):,} of the {examples.rows:,} rows read, first in row {rows[0]}"
            yield RULE.warning(message, fix=fix, evidence={"kind": name, "source_rows": list(rows[:MAX_ROWS])})


def judge_stored(stored: ClassNames, setup: Setup, tally: Tally) -> Findings:
    """Stored counts can rule out a single class. Only the batches can show one, as a collator may change the labels."""
    tally.is_decided |= len(stored.train.counts) > 1
    yield _NO_CLASS_LABELS


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if supervision.batch.number > 1 and (tally.is_decided or (setup.model.classes or 0) < 2):
        yield DONE
        return
    has_choices = supervision.ids is None and "input_ids" in supervision.batch.columns
    if supervision.kind not in ("rows", "tokens") or (setup.model.classes or 0) < 2 or has_choices:
        yield _NO_CLASS_LABELS
    elif not tally.is_decided and "labels" in supervision.batch.columns:
        labels = supervision.batch.array("labels")
        tally.rows += len(labels)
        tally.classes.update(labels[labels >= 0].tolist())
        tally.is_decided = len(tally.classes) > 1
        if setup.hyperparameters.shuffled and tally.rows >= MIN_SHUFFLED_ROWS:
            yield from _one_class(tally)


def judge_all(end: AllDataSeen, setup: Setup, tally: Tally) -> Findings:
    yield from _one_class(tally) if tally.rows >= MIN_ROWS else [_NO_CLASS_LABELS]


def judge_ignored(ignored: IgnoredClass, setup: Setup, tally: Tally) -> Findings:
    yield RULE.warning(
        f"Class {ignored.label} is never trained: the loss has ignore_index={ignored.label}, which is one of the "
        f"{ignored.classes} classes",
        fix="Leave ignore_index at its default of -100 in this loss",
        location=setup.custom_loss or "model.forward",
        evidence={"label": ignored.label},
    )


def _one_class(tally: Tally) -> Findings:
    if not tally.is_decided and len(tally.classes) == 1:
        tally.is_decided, (label,) = True, tally.classes
        yield RULE.warning(
            f"All labels are the same class, so the model can only learn to predict that: {tally.rows:,} rows have "
            f"only label {label}",
            fix="Check the code that parses the labels, and shuffle the dataset before you take a subset",
            evidence={"label": label, "rows": tally.rows},
        )
