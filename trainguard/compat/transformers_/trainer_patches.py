"""The methods of a Trainer that the live guard wraps (transformers 4.57 to 5.27). Imports no library itself.

Callbacks are not enough, as they receive neither the Trainer, nor its batches, nor its exceptions.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainguard.compat.patcher import Patcher

Around = Callable[..., Any]
TRAINING_LOOP = "_inner_training_loop"
BEFORE_UPDATE = "on_pre_optimizer_step"


def wrap_trainer_init(patcher: Patcher, trainer_module: ModuleType, around: Around) -> None:
    patcher.wrap(trainer_module.Trainer, "__init__", around)


def wrap_add_callback(patcher: Patcher, around: Around) -> None:
    """Of all trainers. In `trainer.add_callback(Callback())` the trainer's method is looked up too early to wrap."""
    patcher.wrap(sys.modules["transformers.trainer_callback"].CallbackHandler, "add_callback", around)


def wrap_training_loop(patcher: Patcher, trainer: Any, around: Around) -> None:
    patcher.wrap(trainer, TRAINING_LOOP, around)


def wrap_training_loop_parts(patcher: Patcher, trainer: Any, around: Around) -> None:
    """What a loop that is already running will call. Transformers 4.57 has no `_run_epoch`."""
    patcher.wrap(trainer, "_run_epoch", around)
    patcher.wrap(trainer, "_maybe_log_save_evaluate", around)
    patcher.wrap(trainer.callback_handler, "call_event", around)


def wrap_checkpoint_loading(patcher: Patcher, trainer: Any, around: Around) -> None:
    patcher.wrap(trainer, "_load_from_checkpoint", around)


def wrap_batch_sampling(patcher: Patcher, trainer: Any, around: Around) -> None:
    patcher.wrap(trainer, "get_batch_samples", around)


def wrap_training_step(patcher: Patcher, trainer: Any, around: Around) -> None:
    patcher.wrap(trainer, "training_step", around)


def wrap_evaluation_loop(patcher: Patcher, trainer: Any, around: Around) -> None:
    patcher.wrap(trainer, "evaluation_loop", around)


def wrap_prediction_step(patcher: Patcher, trainer: Any, around: Around) -> None:
    patcher.wrap(trainer, "prediction_step", around)


def wrap_train_begin(patcher: Patcher, trainer: Any, around: Around) -> bool:
    """Around `on_train_begin` of all callbacks together. False if there is no such event."""
    return patcher.wrap(trainer.callback_handler, "on_train_begin", around)


def wrap_before_update(patcher: Patcher, trainer: Any, around: Around) -> None:
    """Around `on_pre_optimizer_step` of all callbacks together."""
    patcher.wrap(trainer.callback_handler, BEFORE_UPDATE, around)


def wrap_callback_changes(patcher: Patcher, trainer: Any, around: Around) -> None:
    for name in ("add_callback", "remove_callback", "pop_callback"):
        patcher.wrap(trainer.callback_handler, name, around)


def wrap_epoch_end(patcher: Patcher, trainer: Any, around: Around) -> None:
    """`around(original, args, state, control)` runs before any callback can change `control`."""
    patcher.wrap(trainer.callback_handler, "on_epoch_end", around)
