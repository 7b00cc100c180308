"""A healthy step enters few of trainguard's functions. The benchmarks measure the time that this costs."""

import statistics
import sys
from collections import Counter

import transformers as hf

from benchmarks.small_step import WARM_UP_STEPS, make_trainer
from tests import kit
from trainguard import TrainGuardCallback
from trainguard.runtime.monitor_set import SAMPLED_EVERY

MAX_FRAMES = 50


def frames_by_step(steps):
    counts = [Counter()]

    def count(frame, event, arg):
        if event == "call" and str(frame.f_globals.get("__name__")).startswith("trainguard"):
            counts[-1][frame.f_code.co_qualname] += 1

    class Count(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            sys.setprofile(count if WARM_UP_STEPS <= state.global_step < steps else None)
            counts.append(Counter())

    guard = TrainGuardCallback()
    try:
        make_trainer(steps, [guard, Count()], length=8).train()
    finally:
        sys.setprofile(None)
    assert (kit.loud(guard.report), guard.report.coverage.batches) == ([], steps)
    return dict(enumerate(counts[WARM_UP_STEPS:steps], WARM_UP_STEPS + 1))


def test_a_small_step_enters_at_most_fifty_frames():
    steps = frames_by_step(96)
    # A batch is built one step before it is trained on, and every 16th step judges the sampled batches.
    usual = [frames for step, frames in steps.items() if step % SAMPLED_EVERY]
    worst = max(usual, key=Counter.total)
    assert 0 < worst.total() <= MAX_FRAMES, worst
    assert statistics.mean(frames.total() for step, frames in steps.items() if step > 64) <= MAX_FRAMES
