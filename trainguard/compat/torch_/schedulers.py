"""Finds an optimizer's scheduler, and reads the length that it was built for (torch 2.6 to 2.13)."""

import gc
from typing import Any, NamedTuple

from torch.optim import lr_scheduler


class Length(NamedTuple):
    steps: int
    warmup: int
    in_updates: bool
    """Whether it is known to count optimizer steps. Some of torch's count epochs."""
    rests: bool = False
    """Whether the learning rate stays above zero after the schedule's end."""


def scheduler_of(optimizer: Any, prepared: list[Any], given: Any = None) -> Any | None:
    """The optimizer's scheduler, if it has exactly one: the `given` one, else among those that accelerate `prepared`.

    Failing both, the heap is searched, as an optimizer has no reference to its scheduler.
    """
    found = [getattr(each, "scheduler", each) for each in (prepared if given is None else [given])]
    if not found and all("initial_lr" in group for group in optimizer.param_groups):
        found = [each for each in gc.get_objects() if issubclass(type(each), lr_scheduler.LRScheduler)]
    found = [each for each in found if _groups_of(each) is optimizer.param_groups]
    return found[0] if len(found) == 1 else None


def length_of(scheduler: Any) -> Length | None:
    """None for a schedule whose end is not known."""
    if type(scheduler) is lr_scheduler.CosineAnnealingLR:
        return Length(scheduler.T_max, 0, False)
    if type(scheduler) is lr_scheduler.OneCycleLR:
        return Length(scheduler.total_steps, 0, True)
    if type(scheduler) is not lr_scheduler.LambdaLR:
        return None
    given = getattr(scheduler.lr_lambdas[0], "keywords", {})
    if isinstance(steps := given.get("num_training_steps"), int | float) and steps > 0:
        rests = bool(given.get("min_lr_rate") or given.get("lr_end"))
        return Length(int(steps), int(given.get("num_warmup_steps") or 0), True, rests)
    return None


def _groups_of(scheduler: Any) -> Any:
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
