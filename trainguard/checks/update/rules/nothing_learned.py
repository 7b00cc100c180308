"""The run ends where it began: neither the loss nor the weights have moved to speak of.

Why: a rate that is too low, or too few updates for it, gives a model that answers as its base does. Nothing fails.
`check` adds up the planned rates, which bound how far Adam can move a weight. A classifier whose weights move, and
whose loss stays at that of always guessing the common class, has collapsed; that is a warning if its rate explains it.

Example:
    TrainingArguments(learning_rate=1e-8)

Fix: raise the learning rate to about 2e-5, or 2e-4 for an adapter, or train for more steps.

Quiet for: a loss that starts near zero; resumed runs; losses that are not taken against labels, which may stay level by
design. A trial of under 24 steps gets a note.
"""

from math import sqrt
from statistics import fmean, pvariance

from trainguard.checks.update.facts import Displacement, PlannedUpdates
from trainguard.checks.update.rules._suspects import USUAL_RATES, WRECKING_RATE, high_rate
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

WINDOW, TRIAL_STEPS, COLLAPSE_STEPS = 64, 24, 48
# Pretrained weights are of the order of 0.02, and a light fine-tune moves them by some thousandths of that.
STILL = 2e-5
FLOOR, PROGRESS, AT_CHANCE = 0.05, 0.02, 0.95


_CAUSES = (
    *("learning-rate-zero", "nothing-trainable", "nothing-supervised", "weights-not-updating", "nonfinite-update"),
    *("optimizer-misses-parameters", "low-precision-updates-lost", "config-value-implausible", "loss-diverged"),
    *("gradients-mishandled", "schedule-misfits-run", "inputs-degenerate", "softmax-twice", "config-conflict"),
)

RULE = Rule(__name__, __doc__, "warning", "note", suppressed_by=_CAUSES)


def judge_plan(plan: PlannedUpdates, setup: Setup) -> Findings:
    given = setup.hyperparameters
    if 0 < (reach := plan.steps * plan.rate) < STILL:
        yield RULE.finding(
            _level(plan.steps),
            f"{plan.steps:,} updates at a learning rate of {plan.rate:g} move no weight by more than {reach:.1g}, "
            "which is too little to change what the model does",
            fix=_fix(given.rate),
            location="args.learning_rate",
            evidence={"steps": plan.steps, "rate": plan.rate},
        )


def judge_end(end: Displacement, setup: Setup) -> Findings:
    if not (size := min(len(end.losses) // 3, WINDOW)):
        yield RULE.not_applicable("the run had fewer than 3 updates")
        return
    first, last = end.losses[:size], end.losses[-size:]
    began, ended = fmean(first), fmean(last)
    noise = sqrt((pvariance(first) + pvariance(last)) / size)
    has_fallen = max(began, fmean(first[:3]) - 2 * noise) - ended > max(PROGRESS * began, 2 * noise)
    given = setup.hyperparameters
    losses = f"the loss went from {began:.3g} to {ended:.3g} in {end.steps:,} updates"
    evidence = {"began": began, "ended": ended, "steps": end.steps, "displacement": end.distance}
    at_chance = bool(end.guess and ended > AT_CHANCE * end.guess) and end.steps >= COLLAPSE_STEPS
    if end.distance < STILL and began >= FLOOR and not has_fallen:
        cause, fix = _why_still(setup, end.steps)
        message = f"{losses}, and the weights moved by only {end.distance:.1g}: {cause}"
        yield RULE.finding(_level(end.steps), message, fix=fix, evidence=evidence)
    elif at_chance and (end.pretrained or (given.rate or 0) > WRECKING_RATE) and (suspect := high_rate(given)):
        message = f"{losses}, and guessing without looking at the input scores {end.guess:.3g}: {suspect.cause}"
        yield RULE.warning(message, fix=suspect.fix, evidence=evidence)


def _why_still(setup: Setup, steps: int) -> tuple[str, str]:
    given = setup.hyperparameters
    if given.clip is not None and given.clip < 1e-4:
        return f"the gradients are clipped to a norm of {given.clip:g}", "set max_grad_norm to 1.0"
    if given.rate is None:
        return "the optimizer's steps are too small", "raise its step size"
    if not given.adam:
        return f"the learning rate of {given.rate:g} is too low for this optimizer", "raise it, or use AdamW"
    return f"the learning rate of {given.rate:g} is too low for so few steps ({steps:,})", _fix(given.rate)


def _fix(rate: float | None) -> str:
    return "train for more steps" if (rate or 0) >= 2e-4 else f"raise the learning rate: {USUAL_RATES}"


def _level(steps: int) -> Severity:
    return "note" if steps < TRIAL_STEPS else "warning"
