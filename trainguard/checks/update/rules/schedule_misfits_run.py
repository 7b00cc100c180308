"""The learning-rate schedule is stepped past its end, never, or at another pace than it was built for.

Why: past its end a schedule gives a rate of zero, or a cosine that rises again. One that is stepped once an epoch, or
was sized in batches under accumulation, stays in its warm-up or never decays.

Example:
    scheduler = get_scheduler("linear", optimizer, 100, num_training_steps=len(loader) * epochs)
    for epoch in range(epochs):
        train_one_epoch()
        scheduler.step()

Fix: build it for the run's number of optimizer steps, and step it once after each.

Quiet for: constant rates, restarts, schedules with a floor or of your own making, and torch's schedules that count
epochs. A schedule that is merely longer than a Trainer's run is a note.
"""

from dataclasses import dataclass

from trainguard.checks.update.facts import SchedulePace, ScheduleSize
from trainguard.core.findings import Finding
from trainguard.core.rule import Findings, Rule, Setup

# A schedule may be out by a few steps of rounding.
SLACK, FEWEST_STEPS = 1.2, 8


@dataclass
class Memory:
    told: bool = False


RULE = Rule(__name__, __doc__, "warning", "note", state=Memory, suppressed_by=("learning-rate-zero",))


def judge_size(size: ScheduleSize, setup: Setup, memory: Memory) -> Findings:
    told = f"the learning-rate schedule is built for {size.length:,} steps, and the run has {size.steps:,}"
    fix, evidence = f"build the scheduler for {size.steps:,} steps", {"length": size.length, "steps": size.steps}
    if size.steps < FEWEST_STEPS:
        return
    if size.steps > SLACK * size.length + 2 and not size.rests:
        yield RULE.warning(f"{told}, so it is stepped past its end", fix=fix, evidence=evidence)
    elif size.warmup >= size.steps:
        yield RULE.warning(f"{told}, all within its {size.warmup:,} steps of warm-up", fix=fix, evidence=evidence)
    elif size.accumulation > 1 and abs(size.length / size.steps / size.accumulation - 1) < 0.1:
        cause = f"it counts batches, and gradient accumulation makes one step of {size.accumulation}"
        yield RULE.warning(f"{told}: {cause}, so the rate never decays", fix=fix, evidence=evidence)
    elif size.length >= 2 * size.steps:
        yield RULE.note(f"{told}, so the rate does not finish its decay", fix=fix, evidence=evidence)


def judge_pace(pace: SchedulePace, setup: Setup, memory: Memory) -> Findings:
    if not memory.told and (finding := _misfit(pace, setup)):
        memory.told = True
        yield finding


def _misfit(pace: SchedulePace, setup: Setup) -> Finding | None:
    built = f"the learning-rate schedule is built for {pace.length:,} steps"
    # A schedule that is stepped after each epoch has its first step only then.
    has_had_its_turn = pace.updates >= FEWEST_STEPS and (pace.epochs > 1 or (pace.ended and pace.in_updates))
    if pace.position > SLACK * pace.length + 2 and not pace.rests:
        message = f"{built}, and has been stepped {pace.position:,} times in {pace.updates:,} updates, past its end"
        fix = "build it for the run's number of optimizer steps, and step it once after each"
    elif not pace.stepped and (
        has_had_its_turn or (pace.updates >= FEWEST_STEPS and pace.rate == 0 and pace.warmup > 1)
    ):
        message = f"{built}, but is never stepped: after {pace.updates:,} updates the rate is still {pace.rate:g}"
        fix = "call scheduler.step() after each optimizer.step()"
    elif has_had_its_turn and pace.in_updates and pace.stepped <= pace.epochs and pace.length >= pace.updates - 1:
        if pace.length < 4 * pace.epochs or (pace.length < 2 * pace.updates / pace.epochs and not pace.ended):
            return None
        message = f"{built}, but is stepped once an epoch: {pace.stepped:,} times in {pace.updates:,} updates"
        fix = "call scheduler.step() after each optimizer.step()"
    elif pace.ended and pace.in_updates and pace.warmup >= pace.position >= pace.updates - 1 >= FEWEST_STEPS:
        message = f"{built}, and the run ended after {pace.position:,}, within its {pace.warmup:,} steps of warm-up"
        fix = "count the warm-up in optimizer steps, and keep it to a tenth of the run"
    else:
        return None
    evidence = {"length": pace.length, "position": pace.position, "updates": pace.updates}
    return RULE.warning(message, fix=fix, location=setup.custom_update, evidence=evidence)
