"""What a resume does to the settings of an optimizer and its scheduler (transformers 4.57 to 5.27, accelerate 1.16).

Loading their state replaces the settings that they were built with, so these are noted just before.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from trainguard.compat import optimizers
from trainguard.compat.patcher import Patcher

Values = dict[str, tuple[float, ...]]
"""Each setting's value in each parameter group. The optimizer's have the names of the training arguments."""

RATE, CURRENT_RATE, OF_SCHEDULER = "learning_rate", "lr", "scheduler."
_GROUP_KEYS = {"lr": CURRENT_RATE, "initial_lr": RATE, "weight_decay": "weight_decay", "eps": "adam_epsilon"}


@dataclass
class StateLoad:
    folder: Path | None = None
    built: Values | None = None
    loaded: Values | None = None
    """Right after loading. A loop's are not seen."""
    stop: Callable[[], None] = lambda: None


_loads: WeakKeyDictionary[Any, StateLoad] = WeakKeyDictionary()
"""By accelerator."""


def watch_trainer(patcher: Patcher, trainer: Any) -> None:
    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        noted = _loads[trainer.accelerator] = StateLoad(built=values_of(trainer.optimizer, trainer.lr_scheduler))
        result = original(*args, **kwargs)
        noted.loaded = values_of(trainer.optimizer, trainer.lr_scheduler)
        return result

    patcher.wrap(trainer, "_load_optimizer_and_scheduler", load)


def watch_accelerator(accelerator: Any) -> None:
    """Until `take`. The hook refers to no object, as an accelerator may be copied or pickled."""
    if hasattr(accelerator, "register_load_state_pre_hook") and accelerator not in _loads:
        handle = accelerator.register_load_state_pre_hook(partial(_before_load_state, id(accelerator)))
        _loads[accelerator] = StateLoad(stop=handle.remove)


def take(accelerator: Any) -> StateLoad:
    """What was loaded before the training that now begins."""
    noted = _loads.pop(accelerator, None) or StateLoad()
    noted.stop()
    return noted


def _before_load_state(owner: int, models: Any, folder: str) -> None:
    for accelerator, noted in list(_loads.items()):
        if id(accelerator) == owner:
            noted.folder = Path(folder).absolute()
            if noted.built is None and len(prepared := optimizers.prepared_optimizers(accelerator)) == 1:
                noted.built = values_of(prepared[0], next(iter(optimizers.prepared_schedulers(accelerator)), None))


def values_of(optimizer: Any, scheduler: Any) -> Values:
    """`RATE` is the learning rate that the schedule scales. It never raises, as it runs inside the user's resume."""
    found: Values = {}
    with suppress(Exception):
        groups = [group for group in optimizers.innermost(optimizer).param_groups if group["params"]]
        for key, name in _GROUP_KEYS.items():
            found |= _numbers(name, [group.get(key) for group in groups])
        if "max_momentum" not in groups[0]:  # A cyclic schedule changes these.
            betas = [group.get("betas") or (None, None) for group in groups]
            found |= _numbers("adam_beta1", [each[0] for each in betas])
            found |= _numbers("adam_beta2", [each[1] for each in betas])
            found |= _numbers("momentum", [group.get("momentum") for group in groups])
        scheduler = vars(scheduler).get("scheduler", scheduler)
        found |= _numbers(RATE, vars(scheduler).get("base_lrs", ()))
        if type(scheduler).__module__.startswith("torch."):  # Another class may keep its progress under these names.
            for name in inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch", "verbose"}:
                found |= _numbers(OF_SCHEDULER + name, [vars(scheduler).get(name)])
    return found


def _numbers(name: str, values: Any) -> Values:
    return {name: tuple(values)} if values and all(type(each) in (int, float) for each in values) else {}
