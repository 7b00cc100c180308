"""The loss rises far above its starting value, and stays there.

Why: the first updates have destroyed what the model knew, and the rest of the run has far too little data to relearn
it. Unlike `loss-spike`, this rule needs no stable stretch before the rise. It names the learning rate or float16
weights if they are the likely cause.

It is reported once 16 losses in a row exceed the highest of the first 3 by more than 25% and by more than 0.25. With
Adam at a learning rate above 0.01, it is also reported if they exceed the best level so far by twice that margin, or if
any loss is more than 20 times a first loss above 0.25. Unshuffled data or a custom loss may explain a rise, so those
get a note, unless the learning rate is above 0.01 or the weights are float16.

Example:
    TrainingArguments(learning_rate=0.2)

Fix:
    TrainingArguments(learning_rate=2e-4)

Quiet for: noise, and losses that are not computed from labels, as in reinforcement learning and adversarial training.

Reports: https://github.com/artidoro/qlora/issues/67
"""

from collections import deque
from dataclasses import dataclass, field
from math import inf
from typing import Any

from trainguard.checks.update.facts.losses import StepLosses
from trainguard.checks.update.rules._causes import EXTREME_LEARNING_RATE, half_weights, high_rate
from trainguard.checks.update.rules._rising_loss import describe_rise, margin, with_cause
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import Finding
from trainguard.core.rule import DONE, Findings, Rule, Setup

# If losses are independent, 16 in a row all exceed the highest of 3 once in 1,000 tries, even with no margin.
FIRST_STEPS, HIGH_STEPS = 3, 16
MIN_RISE, EXPLOSION_FACTOR = 0.25, 20

_NO_LABELS = "the loss is not computed from labels"
_CAUSES = ("loss-spike", "config-value-implausible", "gradients-mishandled", "nonfinite-update")


@dataclass
class LossCurve:
    supervised: bool = False
    first: list[float] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=HIGH_STEPS))
    best: float = inf
    """The lowest level that the loss has kept for three steps."""
    highest: float = 0.0


RULE = Rule(__name__, __doc__, "warning", "note", state=LossCurve, once=True, suppressed_by=_CAUSES)


def note_labels(supervision: Supervision, setup: Setup, curve: LossCurve) -> Findings:
    if supervision.batch.number > 1:
        yield DONE
        return
    curve.supervised = curve.supervised or any(c.role == "labels" for c in supervision.batch.columns.values())
    yield RULE.not_applicable(f"{_NO_LABELS}, or the run had fewer than {FIRST_STEPS + HIGH_STEPS} updates")


def judge(new: StepLosses, setup: Setup, curve: LossCurve) -> Findings:
    given = setup.hyperparameters
    for _, loss, _ in new.steps:
        (curve.first if len(curve.first) < FIRST_STEPS else curve.recent).append(loss)
        curve.highest = max(curve.highest, loss)
    extreme_rate = given.adam and (given.rate or 0) > EXTREME_LEARNING_RATE
    if extreme_rate and len(curve.recent) >= FIRST_STEPS:
        latest = list(curve.recent)
        curve.best = min(curve.best, *map(max, zip(latest, latest[1:], latest[2:], strict=False)))
    if not (curve.supervised or extreme_rate):
        yield RULE.not_applicable(_NO_LABELS)
    elif len(curve.recent) < HIGH_STEPS:
        yield RULE.not_applicable(f"the run had fewer than {FIRST_STEPS + HIGH_STEPS} updates")
    elif min(curve.first) > 0 and (message := _rise(curve, extreme_rate=extreme_rate)):
        yield _finding(message, curve, setup, extreme_rate=extreme_rate)


def _rise(curve: LossCurve, *, extreme_rate: bool) -> str | None:
    """An extreme learning rate may do its damage in the very first update, or only at the end of the warm-up."""
    start, now, first = max(curve.first), min(curve.recent), curve.first[0]
    if curve.supervised and now > start + margin(start, MIN_RISE):
        return describe_rise("The loss has diverged", f"started at {start:.3g}", curve.recent)
    if extreme_rate and curve.supervised and now > (best := min(first, curve.best)) + 2 * margin(best, MIN_RISE):
        return describe_rise("The loss has diverged", f"was as low as {best:.3g}", curve.recent)
    if extreme_rate and first > MIN_RISE and curve.highest > EXPLOSION_FACTOR * first:
        return f"The loss has exploded: it started at {first:.3g}, and has reached {curve.highest:.3g}"
    return None


def _finding(message: str, curve: LossCurve, setup: Setup, *, extreme_rate: bool) -> Finding:
    given = setup.hyperparameters
    fields: dict[str, Any] = {"split": "train", "evidence": {"began": curve.first[0], "loss": curve.recent[-1]}}
    if not (given.shuffled or given.half or extreme_rate):
        fix = "Shuffle the training data, unless it is ordered from easy to hard on purpose"
        return RULE.note(f"{message}. The data is not shuffled, which may explain this", fix=fix, **fields)
    # A custom loss may grow by design, so there only an extreme learning rate counts as a cause.
    if known := half_weights(given) or (high_rate(given) if extreme_rate or not setup.custom_loss else None):
        return RULE.warning(with_cause(message, known), fix=known.fix, **fields)
    if setup.custom_loss:
        fix = "Check whether a term of the custom loss grows on purpose. If not, add a warm-up"
        return RULE.note(f"{message}. The custom loss may explain this", fix=fix, location=setup.custom_loss, **fields)
    message += ", although the data is shuffled and the learning rate is in the usual range"
    return RULE.warning(message, fix="Add a learning rate warm-up, for example with warmup_steps", **fields)
