"""The loss rises far above where it began, and stays there.

Why: the first updates have wrecked what the model knew, and the rest of the run learns it anew from far too little
data. `loss-spike` needs a calm stretch before the rise; this rule needs none. It names the learning rate or the
float16 weights where they are the cause. In data that is not shuffled the rise may be the data's, and in a loss of
your own its design's, so there it is a note unless the rate is over 0.01.

Example:
    TrainingArguments(learning_rate=0.2)

Fix:
    TrainingArguments(learning_rate=2e-4)

Quiet for: noise; curricula; losses that are not taken against labels, as in reinforcement and adversarial training.

Reports: https://github.com/artidoro/qlora/issues/67
"""

from collections import deque
from dataclasses import dataclass, field
from math import inf
from typing import Any

from trainguard.checks.update.facts import StepLosses
from trainguard.checks.update.rules._suspects import WRECKING_RATE, half_weights, high_rate
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import Finding
from trainguard.core.rule import DONE, Findings, Rule, Setup

# If losses are independent, 16 in a row all exceed the highest of 3 once in 1,000 tries, before any margin.
OPENING_STEPS, HIGH_STEPS = 3, 16
SHARE, LEAST, EXPLOSION = 0.25, 0.25, 20


@dataclass
class Course:
    supervised: bool = False
    opening: list[float] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=HIGH_STEPS))
    best: float = inf
    """The lowest level that it has kept for three steps."""
    highest: float = 0.0
    told: bool = False


_CAUSES = ("loss-spike", "config-value-implausible", "gradients-mishandled", "nonfinite-update")

RULE = Rule(__name__, __doc__, "warning", "note", state=Course, suppressed_by=_CAUSES)


def note_labels(supervision: Supervision, setup: Setup, course: Course) -> Findings:
    if supervision.batch.number > 1:
        yield DONE
        return
    course.supervised = course.supervised or any(c.role == "labels" for c in supervision.batch.columns.values())
    yield RULE.not_applicable("the loss is not taken against labels")


def judge(new: StepLosses, setup: Setup, course: Course) -> Findings:
    given = setup.hyperparameters
    for _, loss, _ in new.steps:
        (course.opening if len(course.opening) < OPENING_STEPS else course.recent).append(loss)
        course.highest = max(course.highest, loss)
    is_wrecking = given.adam and (given.rate or 0) > WRECKING_RATE
    if is_wrecking and len(course.recent) >= OPENING_STEPS:
        latest = list(course.recent)
        course.best = min(course.best, *map(max, zip(latest, latest[1:], latest[2:], strict=False)))
    if not (course.supervised or is_wrecking):
        yield RULE.not_applicable("the loss is not taken against labels")
    elif len(course.recent) < HIGH_STEPS:
        yield RULE.not_applicable(f"the run had fewer than {OPENING_STEPS + HIGH_STEPS} updates")
    elif not course.told and min(course.opening) > 0 and (message := _rise(course, is_wrecking=is_wrecking)):
        course.told = True
        yield _finding(message, course, setup, is_wrecking=is_wrecking)


def _rise(course: Course, *, is_wrecking: bool) -> str | None:
    """At a rate that is known to wreck a model, the first update may do it, or the end of the warm-up."""
    began, now, first = max(course.opening), min(course.recent), course.opening[0]
    stayed = f"has been at least {now:.3g} for the last {HIGH_STEPS} steps"
    if course.supervised and now > began + max(SHARE * began, LEAST):
        return f"the loss began at {began:.3g}, and {stayed}"
    if is_wrecking and course.supervised and now > (best := min(first, course.best)) + 2 * max(SHARE * best, LEAST):
        return f"the loss was as low as {best:.3g}, and {stayed}"
    if is_wrecking and first > LEAST and course.highest > EXPLOSION * first:
        return f"the loss began at {first:.3g}, and has exploded to {course.highest:.3g}"
    return None


def _finding(message: str, course: Course, setup: Setup, *, is_wrecking: bool) -> Finding:
    given = setup.hyperparameters
    fields: dict[str, Any] = {"split": "train", "evidence": {"began": course.opening[0], "loss": course.recent[-1]}}
    if not (given.shuffled or given.half or is_wrecking):
        fix = "shuffle the data, unless it is meant to get harder"
        return RULE.note(f"{message}; the data is not shuffled", fix=fix, **fields)
    # A loss of the user's may grow by design, so there only a rate that wrecks any model counts.
    if suspect := half_weights(given) or (high_rate(given) if is_wrecking or not setup.custom_loss else None):
        return RULE.warning(f"{message}: {suspect.cause}", fix=suspect.fix, **fields)
    return RULE.finding(
        "note" if setup.custom_loss else "warning",
        f"{message}, although the data is shuffled and the learning rate is a usual one",
        fix="see whether a term of the loss grows on purpose" if setup.custom_loss else "add a warm-up",
        location=setup.custom_loss,
        **fields,
    )
