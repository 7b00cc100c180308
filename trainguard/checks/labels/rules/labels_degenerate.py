"""The labels cannot teach the task.

Why: where a reader has lost the labels, every row or token has one class, and the model learns to say that. A loss
whose `ignore_index` is one of a row's classes never teaches that class. In both the loss falls as in a sound run. So it
does for conversations without an assistant's turn, for empty answers, and for KTO labels that are all the same. Pairs
that prefer each answer to the other cancel out. KTO labels that are text, such as "false", are an error.

Example:
    tag = cells[-1] if len(cells) > 1 else "O"   # split on spaces, in a file with tabs

Fix: count the classes of the prepared data, shuffle it before a part is cut off, and ignore only -100.

Quiet for: mere imbalance; a stray row; data in order of class; multiple choice with the right one first;
a padding tag that the loss of a tagger ignores.
"""

from collections import Counter
from dataclasses import dataclass, field

from trainguard.checks.data.facts import Examples
from trainguard.checks.labels.facts import AllDataSeen, ClassNames
from trainguard.checks.update.facts import IgnoredClass
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import MAX_ROWS
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import some

# A class with a share of 2% is absent from so many shuffled rows once in 30,000 runs.
SHUFFLED_ROWS, FEWEST_ROWS = 512, 32
FEWEST_EXAMPLES = 4
# From which share of the rows. Several judges of one pair disagree in sound data too.
_OF_ROWS = {
    "unanswered": (0.1, "have no assistant turn, so they teach no answer", "add the answers as assistant messages"),
    "empty": (0.1, "have an empty answer, which teaches the model to say nothing", "fill or remove those answers"),
    "contradicted": (
        0.5,
        "are contradicted by another that prefers the opposite, so they cancel out",
        "keep one verdict for each pair, and see that no step swaps chosen and rejected",
    ),
}


@dataclass
class Tally:
    rows: int = 0
    classes: Counter[int] = field(default_factory=Counter)
    settled: bool = False


RULE = Rule(__name__, __doc__, "warning", "error", state=Tally)


def judge_examples(examples: Examples, setup: Setup, tally: Tally) -> Findings:
    labels = examples.labels or {}
    if texts := sorted(label for label in labels if isinstance(label, str)):
        yield RULE.error(
            f"the labels are text ({some(list(map(repr, texts)))}), where the trainer needs true or false",
            fix="store them as booleans, without quotes; bool('false') is True",
            location="label",
            evidence={"labels": texts[:MAX_ROWS]},
        )
    elif len(kinds := set(map(bool, labels))) == 1 and sum(labels.values()) >= 2 * FEWEST_EXAMPLES:
        yield RULE.warning(
            f"all {sum(labels.values()):,} answers are labelled {'' if True in kinds else 'un'}desirable "
            f"({some(sorted(labels, key=str, reverse=True))}), so there is nothing to tell them from",
            fix="give both kinds, as true and false; every number but 0 counts as true",
            location="label",
        )
    for name, (share, fault, fix) in _OF_ROWS.items():
        if len(rows := getattr(examples, name)) >= max(FEWEST_EXAMPLES, share * examples.rows):
            message = f"{len(rows):,} of the {examples.rows:,} rows read {fault} (first in row {rows[0]})"
            yield RULE.warning(message, fix=fix, evidence={"kind": name, "source_rows": list(rows[:MAX_ROWS])})


def judge_stored(stored: ClassNames, setup: Setup, tally: Tally) -> Findings:
    tally.settled |= len(stored.train.counts) > 1
    yield RULE.not_applicable("no classifier is trained")


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if supervision.batch.number > 1 and (tally.settled or (setup.model.classes or 0) < 2):
        yield DONE
        return
    has_choices = supervision.ids is None and "input_ids" in supervision.batch.columns
    if supervision.kind not in ("rows", "tokens") or (setup.model.classes or 0) < 2 or has_choices:
        yield RULE.not_applicable("no classifier is trained")
    elif not tally.settled and "labels" in supervision.batch.columns:
        labels = supervision.batch.array("labels")
        tally.rows += len(labels)
        tally.classes.update(labels[labels >= 0].tolist())
        tally.settled = len(tally.classes) > 1
        if setup.hyperparameters.shuffled and tally.rows >= SHUFFLED_ROWS:
            yield from _one_class(tally)


def judge_all(end: AllDataSeen, setup: Setup, tally: Tally) -> Findings:
    yield from _one_class(tally) if tally.rows >= FEWEST_ROWS else [RULE.not_applicable("no classifier is trained")]


def judge_ignored(ignored: IgnoredClass, setup: Setup, tally: Tally) -> Findings:
    yield RULE.warning(
        f"the loss has ignore_index={ignored.label}, which is one of the rows' {ignored.classes} classes, so that "
        "class is never taught",
        fix="leave ignore_index at -100 in this loss",
        location=setup.custom_loss or "model.forward",
        evidence={"label": ignored.label},
    )


def _one_class(tally: Tally) -> Findings:
    if not tally.settled and len(tally.classes) == 1:
        tally.settled, (label,) = True, tally.classes
        yield RULE.warning(
            f"all labels of {tally.rows:,} rows are the same class, {label}, so the model can only learn to say that",
            fix="count the classes where the labels are read, and shuffle the data before a part of it is cut off",
            evidence={"label": label, "rows": tally.rows},
        )
