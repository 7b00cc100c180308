"""The learning rate is zero for the whole run, or for most of it.

Why: such steps cost as much as any other and change nothing. The usual causes are a schedule that was built for fewer
steps than the run has, and a scheduler that was built on a different optimizer.

Zero for the whole run is an error. Zero for more than half of the run, and for more than 2 steps, is a warning.
Transformers' schedules are checked at step 1, and by `check`. Other schedules are reported once half of the run has
passed at zero, or after more than 100 such steps if the run's length is unknown. Custom code that runs during a step
may set the learning rate itself: the schedule is then checked at step 3, and only draws a warning. With a custom
optimizer, a step counts only if a sample of the weights does not change.

Example:
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, num_training_steps=num_epochs)   # steps, not epochs

Fix: give the scheduler the run's number of optimizer steps, or let Trainer create the scheduler.

Quiet for: the first step of warm-up, the last step, a learning rate of zero in only some parameter groups, and
optimizers that set their own learning rate. It is skipped if gradient hooks update the weights.
"""

from trainguard.checks.update.facts.schedule import PlannedLearningRates, ZeroLearningRate
from trainguard.checks.update.rules._schedules import END_STEPS, rebuild_scheduler
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

# A schedule may end a little early on purpose, but not leave most of the run idle.
MAX_ZERO_SHARE = 0.5
# For a run of unknown length. No warm-up or restart stays at exactly zero for this long.
MAX_ZERO_STEPS = 100

RULE = Rule(__name__, __doc__, "error", "warning", once=True)


def judge_plan(plan: PlannedLearningRates, setup: Setup) -> Findings:
    zeros = [step for step, rate in plan.rates if rate == 0]
    evidence = {"steps": plan.steps, "base_rate": plan.base}
    whole_run: Severity = "warning" if setup.custom_update else "error"
    if plan.other_optimizer:
        message = "The learning rate stays at zero, because the scheduler belongs to another optimizer"
        fix = "Build the scheduler on the optimizer that is used for training"
        yield RULE.finding(whole_run, message, fix=fix, evidence=evidence)
    elif plan.base == 0 and len(zeros) == len(plan.rates):
        message = "The learning rate is zero, so the run will not change any weight"
        yield RULE.finding(whole_run, message, fix="Set learning_rate above zero", evidence=evidence)
    elif len(zeros) <= max(END_STEPS, MAX_ZERO_SHARE * len(plan.rates)):
        return
    elif len(zeros) == len(plan.rates) == plan.steps - zeros[0] + 1:
        message = f"The schedule keeps the learning rate at zero from step {zeros[0]} to the last step, {plan.steps}"
        yield RULE.finding(whole_run, message, fix=rebuild_scheduler(plan.steps), evidence=evidence)
    else:
        share, start = len(zeros) / len(plan.rates), zeros[1] if zeros[0] == 1 else zeros[0]
        yield RULE.warning(
            f"The learning rate is zero for {share:.0%} of the run: it reaches zero by step {start} of {plan.steps}",
            fix=rebuild_scheduler(plan.steps),
            evidence={**evidence, "share": share},
        )


def judge_step(zero: ZeroLearningRate, setup: Setup) -> Findings:
    if zero.count > (max(END_STEPS, MAX_ZERO_SHARE * zero.planned) if zero.planned else MAX_ZERO_STEPS):
        of = f" of the run's {zero.planned}" if zero.planned else ""
        yield RULE.warning(
            f"The learning rate has been zero for {zero.count}{of} steps, which did not train the model",
            fix=f"{rebuild_scheduler(zero.planned)}, and on the optimizer that is used for training",
            evidence={"zero_steps": zero.count, "steps": zero.planned},
        )
