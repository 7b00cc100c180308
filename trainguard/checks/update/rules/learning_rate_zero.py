"""The learning rate is zero for the whole run, or for most of it.

Why: such steps cost as much as any other and change nothing. The usual causes are a schedule that was built for fewer
steps than the run has, and a scheduler that was built on another optimizer. The whole run is an error, unless your own
code runs during a step and may set the rate. More than half of the run is a warning.

Example:
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, num_training_steps=num_epochs)   # steps, not epochs

Fix: give the scheduler the run's number of optimizer steps, or leave the schedule to Trainer.

Quiet for: the first step of warm-up, the last step, a zero rate for some groups, and optimizers that set their own.
A run whose weights are updated from gradient hooks is skipped.
"""

from dataclasses import dataclass

from trainguard.checks.update.facts import RatePlan, ZeroRate
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

# A correct schedule may be zero in its first step and in its last.
NORMAL_ZEROS = 2
# A schedule may end a little early on purpose, but not leave most of the run idle.
IDLE_SHARE = 0.5
# Where the run's length is unknown. No warm-up or restart rests at exactly zero for so long.
IDLE_STEPS = 100

_FIX = "build the scheduler on the optimizer that trains, for the run's number of steps, or leave it to Trainer"


@dataclass
class Memory:
    told: bool = False


RULE = Rule(__name__, __doc__, "error", "warning", state=Memory)


def judge_plan(plan: RatePlan, setup: Setup, memory: Memory) -> Findings:
    zeros = [step for step, rate in plan.rates if rate == 0]
    evidence = {"steps": plan.steps, "base_rate": plan.base}
    whole_run: Severity = "warning" if setup.custom_update else "error"
    if plan.detached:
        message = "the learning rate is zero, and stays so because the scheduler belongs to another optimizer"
        finding = RULE.finding(whole_run, message, fix=_FIX, evidence=evidence)
    elif plan.base == 0 and len(zeros) == len(plan.rates):
        message = "the learning rate is zero, so the run changes no weight"
        finding = RULE.finding(whole_run, message, fix="set learning_rate above zero", evidence=evidence)
    elif len(zeros) <= max(NORMAL_ZEROS, IDLE_SHARE * len(plan.rates)):
        return
    elif len(zeros) == len(plan.rates) == plan.steps - zeros[0] + 1:
        message = f"the schedule keeps the learning rate at zero from step {zeros[0]} to the last, {plan.steps}"
        finding = RULE.finding(whole_run, message, fix=_FIX, evidence=evidence)
    else:
        share, start = len(zeros) / len(plan.rates), zeros[1] if zeros[0] == 1 else zeros[0]
        message = f"the learning rate is zero for {share:.0%} of the run: by step {start} of {plan.steps}, and after it"
        finding = RULE.warning(message, fix=_FIX, evidence={**evidence, "share": share})
    memory.told = True
    yield finding


def judge_step(zero: ZeroRate, setup: Setup, memory: Memory) -> Findings:
    limit = max(NORMAL_ZEROS, IDLE_SHARE * zero.planned) if zero.planned else IDLE_STEPS
    if zero.count > limit and not memory.told:
        memory.told = True
        of = f" of the run's {zero.planned}" if zero.planned else ""
        message = f"the learning rate has been zero for {zero.count}{of} steps"
        yield RULE.warning(message, fix=_FIX, evidence={"zero_steps": zero.count, "steps": zero.planned})
