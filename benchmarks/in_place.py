"""The time that a small step spends in trainguard's code, measured where it is spent: `python -m benchmarks.in_place`.

Each entry point of the guard gets a timer, and so does each call from it back into the run. A paired benchmark
has an error near the figure itself, and a tight loop keeps the guard's code in the caches as no real step does.
During the warm-up, a profiler makes sure that none of that code runs without a timer.
"""

import argparse
import gc
import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from time import perf_counter
from types import FrameType
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.nn.utils import clip_grad
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from transformers import Trainer
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import RemoveColumnsCollator

from benchmarks.small_step import TRAINERS, WARM_UP_STEPS
from trainguard import TrainGuardCallback
from trainguard.batches import loader_tap
from trainguard.batches.collate import CollatorCall
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.checks.layout.readers.attention import _LayoutHook
from trainguard.compat.patcher import PatchedMethod
from trainguard.tracing.hooks import Hook

RUN = "the run's own"
AUDITED_STEPS = WARM_UP_STEPS - 2
_SCALING = ((clip_grad, "_clip_grads_with_norm_"), (torch.nn.utils, "clip_grads_with_norm_"))
_INTO_THE_GUARD = (
    (CollatorCall, "__call__", "collation"),
    (_LayoutHook, "__call__", "attention hooks"),
    (Hook, "__call__", "output hooks"),
    *((module, name, "clip_grad_norm_") for module, name in _SCALING),
    *((TrainGuardCallback, name, name) for name in ("on_pre_optimizer_step", "on_optimizer_step", "on_step_end")),
)
_BACK_TO_THE_RUN = (
    (Trainer, "get_batch_samples"),
    (Trainer, "training_step"),
    (Accelerator, "backward"),
    (Accelerator, "clip_grad_norm_"),
    (CallbackHandler, "on_pre_optimizer_step"),
    (_MapDatasetFetcher, "fetch"),
    (RemoveColumnsCollator, "__call__"),
)


class Timers:
    def __init__(self, further_ways_back: Sequence[tuple[Any, str]]) -> None:
        self._ways_back = (*_BACK_TO_THE_RUN, *further_ways_back)
        self.steps: list[Counter[str]] = []
        self.untimed: set[str] = set()
        self._spent: Any = Counter()
        self._owner, self._since = RUN, perf_counter()

    def timed(self, function: Callable[..., Any], owner: str) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            now, outer = perf_counter(), self._owner
            self._spent[outer] += now - self._since
            self._owner, self._since = owner, perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                now = perf_counter()
                self._spent[self._owner] += now - self._since
                self._owner, self._since = outer, perf_counter()

        return call

    def _audit(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and self._owner == RUN and frame.f_globals.get("__name__", "").startswith("trainguard."):
            self.untimed.add(frame.f_code.co_qualname)

    def end_step(self, *args: Any, **kwargs: Any) -> None:
        """Not a callback, which the guard would take for code that may change the update."""
        self.steps.append(self._spent)
        self._spent = Counter()
        sys.setprofile(self._audit if 1 < len(self.steps) < AUDITED_STEPS else None)
        if len(self.steps) > 1:
            return
        # Only now, when the guard has seen that all of these are the libraries' own.
        owner: Any
        for owner, name, label in _INTO_THE_GUARD:
            setattr(owner, name, self.timed(getattr(owner, name), label))
        for owner in gc.get_objects():
            if type(owner) is PatchedMethod:
                owner.__call__ = self.timed(owner.__call__, owner._name)
            elif type(owner) is GuardedFetcher:
                vars(owner)["fetch"] = self.timed(owner.fetch, "collation")
        for owner, name in self._ways_back:
            setattr(owner, name, self.timed(getattr(owner, name), RUN))
        vars(loader_tap)["next"] = self.timed(next, RUN)


def measure(make: Callable[..., Trainer], steps: int, further_ways_back: Sequence[tuple[Any, str]] = ()) -> None:
    timers, guard = Timers(further_ways_back), TrainGuardCallback()
    for module, name in _SCALING:
        setattr(module, name, timers.timed(getattr(module, name), RUN))
    trainer = make(WARM_UP_STEPS + steps, [guard])
    trainer._maybe_log_save_evaluate = timers.end_step
    trainer.train()
    if guard.report.verdict != "pass":
        sys.exit(f"the guarded run's verdict is {guard.report.verdict}, so its time says nothing")
    if timers.untimed:
        sys.exit(f"the guard's code ran without a timer, so the figure would be too low: {sorted(timers.untimed)}")
    timed = timers.steps[WARM_UP_STEPS : WARM_UP_STEPS + steps]
    parts = {name: np.array([step[name] for step in timed]) * 1e6 for name in dict.fromkeys(sum(timed, Counter()))}
    own = parts.pop(RUN)
    total = sum(parts.values(), np.zeros(len(timed)))
    print(f"{'microseconds a step':32} median   mean")
    for name, values in (*parts.items(), ("the guard in all", total), (RUN, own)):
        print(f"{name:32} {np.median(values):6.0f} {values.mean():6.0f}")
    print(f"the guard's share: {total.mean() / own.mean():.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=400)
    parser.add_argument("--model", choices=TRAINERS, default="language model")
    options = parser.parse_args()
    measure(TRAINERS[options.model], options.steps)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    main()
