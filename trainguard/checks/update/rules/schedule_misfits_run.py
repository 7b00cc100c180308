"""The learning rate scheduler is stepped past its end, never, or at a different pace than it was built for.

Why: past its end, a schedule gives a learning rate of zero, or a cosine that rises again. A schedule that is stepped
once per epoch, or that was sized in batches despite gradient accumulation, stays in its warm-up or never decays.

A scheduler that is passed to a Trainer is checked at the start, and by `check`, if the run has at least 8 steps. In a
custom loop it is checked every 8 updates and at the end. It is past its end after more than 1.2 times its length plus 2
steps. It counts batches if its length is within 10% of steps times accumulation steps. A schedule that is otherwise at
least twice as long as a Trainer's run is a note.

Example:
    scheduler = get_scheduler("linear", optimizer, 100, num_training_steps=len(loader) * epochs)
    for epoch in range(epochs):
        train_one_epoch()
        scheduler.step()

Fix: build the scheduler for the run's number of optimizer steps, and step it once after each of them.

Quiet for: constant learning rates, restarts, schedules with a minimum learning rate, custom schedules, and torch's
schedules that count epochs.
"""

from trainguard.checks.update.facts.schedule import LoopSchedule, Schedule, TrainerSchedule
from trainguard.checks.update.rules._schedules import END_STEPS, rebuild_scheduler
from trainguard.core.rule import Findings, Rule, Setup

# Rounding may make a run a little longer than its schedule.
MAX_OVERRUN_FACTOR = 1.2
MIN_STEPS = 8

_STEP_IT = "Call scheduler.step() after each optimizer.step()"

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "note",
    otherwise="the run has no custom scheduler of a fixed length",
    once=True,
    suppressed_by=("learning-rate-zero",),
)


def judge_trainer(run: TrainerSchedule, setup: Setup) -> Findings:
    schedule = run.schedule
    sizes = f"it is built for {schedule.length:,} steps, and the run has {run.steps:,}"
    fix, evidence = rebuild_scheduler(run.steps), {"length": schedule.length, "steps": run.steps}
    if run.steps < MIN_STEPS:
        return
    if _is_past_end(schedule, run.steps):
        message = f"The learning rate schedule will be stepped past its end: {sizes}"
        yield RULE.warning(message, fix=fix, evidence=evidence)
    elif schedule.warmup >= run.steps:
        message = (
            f"The whole run will be learning rate warm-up: the schedule has {schedule.warmup:,} steps of warm-up, and "
            f"the run has {run.steps:,} steps"
        )
        yield RULE.warning(message, fix=f"{fix}, and with about a tenth of that as warm-up", evidence=evidence)
    elif run.accumulation > 1 and abs(schedule.length / run.steps / run.accumulation - 1) < 0.1:
        message = (
            f"The learning rate schedule counts batches instead of optimizer steps, so it will not finish its decay: "
            f"{sizes}, with {run.accumulation} accumulated batches in each"
        )
        yield RULE.warning(message, fix=fix, evidence=evidence)
    elif schedule.length >= 2 * run.steps:
        yield RULE.note(f"The learning rate schedule will not finish its decay: {sizes}", fix=fix, evidence=evidence)


def judge_loop(loop: LoopSchedule, setup: Setup) -> Findings:
    if misfit := _loop_misfit(loop):
        message, fix = misfit
        evidence = {"length": loop.schedule.length, "position": loop.position, "updates": loop.updates}
        yield RULE.warning(message, fix=fix, location=setup.custom_update, evidence=evidence)


def _is_past_end(schedule: Schedule, steps: int) -> bool:
    return steps > MAX_OVERRUN_FACTOR * schedule.length + END_STEPS and not schedule.has_floor


def _loop_misfit(loop: LoopSchedule) -> tuple[str, str] | None:
    """The message and the fix."""
    schedule, updates = loop.schedule, loop.updates
    built = f"it is built for {schedule.length:,} steps"
    # A scheduler that is stepped after each epoch makes its first step only then.
    is_due = updates >= MIN_STEPS and (loop.epochs > 1 or (loop.ended and schedule.in_updates))
    is_stuck_at_zero = updates >= MIN_STEPS and loop.learning_rate == 0 and schedule.warmup > 1
    if _is_past_end(schedule, loop.position):
        return (
            f"The learning rate scheduler is stepped past its end: {built}, and has been stepped {loop.position:,} "
            f"times in {updates:,} updates",
            f"{rebuild_scheduler(None)}, and step it once after each of them",
        )
    if not loop.stepped and (is_due or is_stuck_at_zero):
        return (
            f"The learning rate scheduler is never stepped: {built}, but after {updates:,} updates the learning rate "
            f"is still {loop.learning_rate:g}",
            _STEP_IT,
        )
    if is_due and schedule.in_updates and loop.stepped <= loop.epochs and schedule.length >= updates - 1:
        # A short schedule may be meant to count epochs.
        if schedule.length < 4 * loop.epochs or (schedule.length < 2 * updates / loop.epochs and not loop.ended):
            return None
        return (
            f"The learning rate scheduler is stepped only once an epoch: {built}, but has been stepped "
            f"{'once' if loop.stepped == 1 else f'{loop.stepped:,} times'} in {updates:,} updates",
            _STEP_IT,
        )
    if loop.ended and schedule.in_updates and schedule.warmup >= loop.position >= updates - 1 >= MIN_STEPS:
        return (
            f"The run ended during the learning rate warm-up: it had {loop.position:,} steps, and the schedule has "
            f"{schedule.warmup:,} steps of warm-up",
            "Set num_warmup_steps to about a tenth of the run's optimizer steps",
        )
    return None
