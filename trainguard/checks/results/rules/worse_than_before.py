"""The model that is kept is clearly worse than an earlier or later checkpoint, or than its base model.

Why: a run keeps its last weights, or those that a metric selects. After strong overfitting, a late collapse or a
broken metric, these are not the best ones, and nothing says so. The finding names the checkpoint to keep.

At the end of a run of 16 updates or more, the kept model's evaluation is compared with the best one. A model with
classes or values is reported if its gain over chance (see `no-better-than-baseline`) is lower by 0.1 and by three
standard errors, or by 0.07 and two if its loss has also risen as much as a language model's must. An earlier classifier
counts only if its gain was 0.3 or more. A language model is reported if its loss is higher by 25%, by 0.2 and by three
standard errors; 10% is a note. If `metric_for_best_model` has one value for both checkpoints, the loss decides for any
model. With several evaluation sets, all must be worse. A custom loop may keep its best weights, so it gets a note,
unless it is seen to save only its last ones. `verify` compares the saved model with its base in the same way, row by
row. There it is a note if the base's held-out loss is below 70% of the first training loss, as when a new style is
trained.

After a resume, it is reported if the training loss jumps by 25%, by 0.1 and by four standard errors.

Example:
    TrainingArguments(num_train_epochs=50, eval_strategy="epoch")   # the evaluation loss triples

Fix:
    TrainingArguments(num_train_epochs=50, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)

Quiet for: a best model that is loaded at the end; a loss that rises while the accuracy or the chosen metric holds or
improves; mild overfitting; preference and reinforcement learning losses.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import hypot, isfinite, sqrt
from statistics import fmean, median, pvariance, variance
from typing import NamedTuple

from trainguard.checks.results.facts.outcome import Ended, Examined, ResumedLoss
from trainguard.checks.results.rules._chance import (
    CERTAIN,
    GAIN_ERRORS,
    REAL_GAIN,
    has_learned,
    is_clearly_better,
)
from trainguard.checks.results.rules._metrics import kind_of
from trainguard.core.findings import Finding, Severity
from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.run_length import is_trial
from trainguard.core.results.wording import figure, rows_of
from trainguard.core.rule import Findings, Rule, Setup

MIN_GAIN_LOST, MIN_GAIN_LOST_WITH_LOSS, MIN_GAIN_LOST_AGAINST_METRIC = 0.1, 0.07, 0.3
MIN_RISE, MIN_NOTED_RISE, MIN_NATS, MIN_JUMP = 0.25, 0.1, 0.2, 0.1
MIN_ROWS, MIN_PAIRS, MIN_LOSSES = 8, 4, 3
# Without paired losses: how much the change of one row's loss varies, as a share of the loss.
ROW_SPREAD = 0.5
# The base's held-out loss, as a share of the first training loss.
UNLIKE_TRAINING = 0.7

_NOTHING = "there are no two evaluations of a loss that is computed from labels"
_CAUSES = ("best-metric-reversed", "nonfinite-update", "saved-model-differs")

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "note",
    otherwise=_NOTHING,
    commands=("check", "run", "verify"),
    once=True,
    suppressed_by=_CAUSES,
    judges_weights=True,
)


class _Drop(NamedTuple):
    kept: Measurement
    best: Measurement
    name: str
    now: float
    then: float
    severity: Severity = "warning"

    def figures(self, kept: str, best: str) -> str:
        now, then = figure(self.name, self.now), figure(self.name, self.then)
        return f"{self.name} on {rows_of(self.kept)} is {now} {kept}, and {then} {best}"


def judge_end(ended: Ended, setup: Setup) -> Findings:
    results, drops = ended.results, {}
    step = results.step if results.kept_step is None else results.kept_step
    for split in results.held_out:
        kept = results.current(split)
        others = [each for each in results.splits[split] if each is not kept and each.score]
        # An evaluation from long before the end says little of the weights that are kept.
        if kept and kept.score and others and 2 * kept.step >= step:
            found = [drop for other in others if (drop := _against_other(kept, other, results))]
            drops[split] = max(found, key=_size, default=None)
    if not drops or is_trial(results):
        yield RULE.not_applicable("the run was too short to judge" if drops else _NOTHING)
        return
    chosen = [split for split in drops if any(_chosen(each, results) for each in results.splits[split])]
    deciding = [drops[split] for split in chosen or drops]
    if all(deciding) and (drop := deciding[0]):
        yield _of_run(drop, results, setup)


def judge_saved(examined: Examined, setup: Setup) -> Findings:
    saved, base = examined.results.main, examined.results.base
    if saved is None or saved.score is None or base is None or base.score is None:
        yield RULE.not_applicable("there is no score of the base model to compare with")
        return
    drop = _of_loss(saved, base) if saved.score.name == "loss" else _of_gain(saved, base, MIN_GAIN_LOST)
    first = examined.recorded.first_loss if examined.recorded and saved.split != TRAIN else None
    if drop and drop.severity == "warning" and drop.name == "loss" and drop.then < UNLIKE_TRAINING * (first or 0):
        yield RULE.note(
            "The model has become worse on held-out text that is unlike its training text: "
            + drop.figures("for the saved model", "for the base"),
            fix="If it should keep that ability, add such text to the training data, or lower the learning rate",
            split=saved.split,
        )
    elif drop and drop.severity == "warning":
        yield RULE.warning(
            f"Training has made the model worse than its base: {drop.figures('for the saved model', 'for the base')}",
            fix="Lower the learning rate or the number of epochs, and check that each target belongs to its input",
            split=saved.split,
            evidence={"figure": drop.name, "trained": drop.now, "base": drop.then, "rows": saved.score.rows},
        )


def judge_resume(resumed: ResumedLoss, setup: Setup) -> Findings:
    before, after = ([loss for loss in losses if isfinite(loss)] for losses in (resumed.before, resumed.after))
    if min(len(before) * resumed.steps_per_loss, len(after)) < MIN_LOSSES or len(before) < 2:
        yield RULE.not_applicable(_NOTHING)
        return
    # Differences of neighbours leave out the trend, and the last few losses are the level that was reached.
    steps = [later - earlier for earlier, later in pairwise(before)]
    spread = pvariance(steps) / 2 * resumed.steps_per_loss if len(steps) > 1 else 0.0
    level, first = before[-max(len(before) // 4, 2) :], after[: max(len(after) // 2, MIN_LOSSES)]
    spread = max(spread, variance(first) if len(before) < MIN_ROWS else 0.0)
    error = sqrt(spread / len(first) + spread / len(level) / resumed.steps_per_loss)
    was, now = fmean(level), median(first)
    if now - was <= max(MIN_RISE * abs(was), MIN_JUMP, (CERTAIN + 1) * error) or min(first) <= max(level):
        return
    message = f"The loss jumped after resuming from step {resumed.step:,}: it was {was:.3g}, and is now {now:.3g}"
    if resumed.first is not None and resumed.first > was and now - was > (resumed.first - was) / 2:
        message += f". The run began at {resumed.first:.3g}, so most of its training is lost"
    yield RULE.warning(
        message,
        fix="Check that the checkpoint's weights are loaded, and that the data and its preparation have not changed",
        location=resumed.checkpoint or "resume_from_checkpoint",
        evidence={"before": was, "after": now, "step": resumed.step},
    )


def _against_other(kept: Measurement, other: Measurement, results: Results) -> _Drop | None:
    assert kept.score is not None and other.score is not None
    if kept.score.name != other.score.name or kept.score.rows != other.score.rows:
        return None
    # A new head guesses rare classes by luck, and one that is trained on wrong targets has lucky moments.
    if other.step < kept.step and (other.score.gain or 0) < REAL_GAIN and kept.score.name != "loss":
        is_guessing = kept.loss and other.loss and other.loss > (1 + MIN_NOTED_RISE) * kept.loss > 0
        if is_guessing or not has_learned(other.score):
            return None
    name = _chosen(kept, results)
    lead = kept.metrics[name] - other.metrics[name] if name and name in other.metrics else None
    is_selected = results.metric is not None and kept.step == results.best_step
    if lead is not None and not abs(lead) > 0 and other.step > kept.step:
        return _of_gain(kept, other, MIN_GAIN_LOST) or _despite_a_tie(kept, other, name or "")
    is_preferred = is_selected or (lead is not None and (lead if results.greater_is_better else -lead) >= 0)
    if kept.score.name != "loss":
        if not is_preferred and (rise := _of_loss(kept, other)) and rise.severity == "warning":
            return _of_gain(kept, other, MIN_GAIN_LOST_WITH_LOSS, GAIN_ERRORS)
        return _of_gain(kept, other, MIN_GAIN_LOST_AGAINST_METRIC if is_preferred else MIN_GAIN_LOST)
    return None if (is_preferred and lead != 0) or _has_improved(kept, other) else _of_loss(kept, other)


def _despite_a_tie(kept: Measurement, later: Measurement, name: str) -> _Drop | None:
    """The first of equal scores is kept. That is right if the score is perfect, or is the true figure."""
    assert kept.score is not None and later.score is not None
    if kept.score.name == "loss":
        is_perfect = kept.metrics[name] in ((0,) if kind_of(name) == "error rate" else (1, 100))
        return None if is_perfect else _of_loss(kept, later)
    gained = (later.score.gain or 0) - (kept.score.gain or 0)
    return _of_loss(kept, later) if gained >= MIN_GAIN_LOST and is_clearly_better(later.score) else None


def _of_gain(kept: Measurement, best: Measurement, least: float, errors: float = CERTAIN) -> _Drop | None:
    now, then = kept.score, best.score
    if now is None or then is None or now.gain is None or then.gain is None or not is_clearly_better(then):
        return None
    if then.gain - now.gain < max(least, errors * hypot(now.noise, then.noise)):
        return None
    # With rare classes, fewer found can go with more correct answers. That is a choice of threshold.
    return _Drop(kept, best, now.name, now.value, then.value) if now.value < then.value else None


def _of_loss(kept: Measurement, best: Measurement) -> _Drop | None:
    assert kept.score is not None and best.score is not None
    now, then = (kept.score.value, best.score.value) if kept.score.name == "loss" else (kept.loss, best.loss)
    if now is None or then is None or kept.score.rows < MIN_ROWS:
        return None
    error = _paired_error(kept.losses, best.losses)
    if not now - then > max(
        MIN_NATS, CERTAIN * (ROW_SPREAD * then / sqrt(kept.score.rows) if error is None else error)
    ):
        return None
    if now < (1 + MIN_NOTED_RISE) * then:
        return None
    return _Drop(kept, best, "loss", now, then, "warning" if now >= (1 + MIN_RISE) * then else "note")


def _paired_error(first: Sequence[float], second: Sequence[float]) -> float | None:
    changes = [a - b for a, b in zip(first, second, strict=False) if isfinite(a - b)]
    if len(first) != len(second) or len(changes) < MIN_PAIRS:
        return None
    return sqrt(variance(changes) / len(changes))


def _has_improved(kept: Measurement, other: Measurement) -> bool:
    """Whether a well-known metric of the user's is better, although the loss is not."""
    for name in kept.metrics.keys() & other.metrics.keys():
        change = kept.metrics[name] - other.metrics[name]
        if (kind := kind_of(re.sub("^mean_token_", "", name))) and (-change if kind == "error rate" else change) > 0:
            return True
    return False


def _chosen(measurement: Measurement, results: Results) -> str | None:
    return next((name for name in measurement.metrics if results.is_chosen(measurement.split, name)), None)


def _size(drop: _Drop) -> tuple[bool, float]:
    return drop.severity == "warning", -drop.then if drop.name == "loss" else drop.then


def _of_run(drop: _Drop, results: Results, setup: Setup) -> Finding:
    kept, best, name = drop.kept, drop.best, _chosen(drop.kept, results)
    subject = "The last model" if results.kept_step is None else "The model that is kept"
    rival = "it was before training" if not best.step else f"{'a later' if best.step > kept.step else 'an earlier'} one"
    message = f"{subject} is worse than {rival}: {drop.figures(f'at step {kept.step:,}', f'at step {best.step:,}')}"
    if name and kept.step == results.best_step:
        stuck = not abs(kept.metrics[name] - best.metrics.get(name, float("inf"))) > 0
        message += f". It was selected by the metric {name!r}"
        message += f", which is {kept.metrics[name]:.3g} at both steps" if stuck else ""
        message += ", and the run was stopped early" if results.stopped_early else ""
        remedy = f"correct how compute_metrics computes {name!r}, or set metric_for_best_model='loss'"
    elif not best.step:
        remedy = "lower the learning rate, and check that each target belongs to its input"
    elif results.kept_step is None:
        remedy = f"keep the weights of step {best.step:,}, unless your training loop already restores them"
    elif setup.custom_update and setup.args is None:
        remedy = f"save the model only when its evaluation improves, or stop after about {best.step:,} steps"
    else:
        remedy = f"set load_best_model_at_end=True, or stop after about {best.step:,} steps"
    checkpoint = results.checkpoints.get(best.step)
    return RULE.finding(
        "note" if results.kept_step is None else drop.severity,
        message,
        fix=f"Use {checkpoint}. For the next run, {remedy}" if checkpoint else remedy[0].upper() + remedy[1:],
        split=kept.split,
        evidence={"figure": drop.name, "kept": drop.now, "best": drop.then, "best_step": best.step},
    )
