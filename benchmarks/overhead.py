"""What the guard costs: `python -m benchmarks.overhead [STEPS]`."""

import gc
import logging
import sys
import time
import tracemalloc
from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from benchmarks.small_step import (
    TRAINERS,
    WARM_UP_STEPS,
    collate,
    make_rows,
    make_trainer,
    mean_with_error,
    percent_added,
    step_times,
)
from trainguard import GuardedCollator, TrainGuardCallback


def step_overhead(steps: int, model: str) -> None:
    """Two equal trainers differ for as long as they live, so each of the six orders gets new ones."""
    make, total, rounds = TRAINERS[model], steps + WARM_UP_STEPS, []
    for order in permutations(range(3)):
        callback = TrainGuardCallback()
        times = step_times([make(total, [callback] if role == 1 else []) for role in order])
        assert callback.report.coverage.batches == total
        plain, guarded, control = times[np.argsort(order)]
        added, noise = percent_added((plain + control) / 2, guarded), percent_added(plain, control)
        rounds.append((np.median(plain), added.mean(), noise.mean()))
    seconds, added, noise = np.array(rounds).T
    print(f"{model}, unguarded: {seconds.mean() * 1e3:.1f} ms ({len(rounds)} rounds of {steps} steps)")
    print(f"  the guard adds:       {mean_with_error(added)}")
    print(f"  control, no guard:    {mean_with_error(noise)}")


def batch_work() -> None:
    """Copying and comparing the rows, measuring the batch, and judging it. The collator itself costs nothing here."""
    rows = make_rows(8, 2048)
    batch = collate(rows)
    guarded = GuardedCollator(lambda _: dict(batch), model=make_trainer(1).model)
    work, collation = _median_ms(lambda: guarded(rows)), _median_ms(lambda: collate(rows))
    print(f"batch work at 8x2048:   {work:.3f} ms ({work / collation:.2f} times a bare NumPy collator)")


def memory_growth() -> None:
    sizes = []

    class Weigh(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == 100:
                tracemalloc.start()
            if state.global_step in (150, 350):
                gc.collect()
                own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/trainguard/*")])
                sizes.append(sum(trace.size for trace in own.traces))

    make_trainer(350, [TrainGuardCallback(), Weigh()], batch=2, length=8).train()
    tracemalloc.stop()
    print(f"memory over 200 steps:  {sizes[1] - sizes[0]:+,} bytes allocated by trainguard")


def _median_ms(work: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(2000):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds)) * 1e3


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    for name in TRAINERS:
        step_overhead(int(sys.argv[1]) if len(sys.argv) > 1 else 400, name)
    batch_work()
    memory_growth()
