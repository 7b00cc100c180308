"""The first training step as far as its loss, for a dry run. Needed while Trainer offers none (transformers 5.27)."""

from math import ceil
from typing import Any, NoReturn

import torch

from trainguard.compat.ownership import user_method
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.trainer import TRAINING_LOOP, count_of_labels, tracker_callbacks

_ANY_LENGTH = 1000
"""A loss may read how long the run is, and how long does not matter in its first step."""


def has_own_loop(trainer: Any) -> bool:
    return user_method(trainer, "train", TRAINING_LOOP, "_run_epoch", "get_batch_samples") is not None


def begin(trainer: Any) -> None:
    """Give the trainer the state, the optimizer and the callbacks' preparations that its first step would find."""
    if trainer.is_in_train:
        return
    args, state, handler = trainer.args, trainer.state, trainer.callback_handler
    trainer.is_in_train, state.epoch = True, 0
    state.max_steps = args.max_steps if args.max_steps > 0 else _ANY_LENGTH
    state.num_train_epochs = ceil(args.num_train_epochs)
    trainer.create_optimizer_and_scheduler(state.max_steps)
    trackers = tracker_callbacks(trainer)
    handler.callbacks = [callback for callback in handler.callbacks if callback not in trackers]
    handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
    for event in (handler.on_train_begin, handler.on_epoch_begin, handler.on_step_begin):
        trainer.control = event(args, state, trainer.control)


class _AtBackward(BaseException):
    """Ends the step, past any `except Exception` in it."""


def forward_only(trainer: Any, model: Any, inputs: Any) -> None:
    """`training_step`, up to the first backward pass."""

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _AtBackward

    with Patcher() as patcher, torch.enable_grad():
        patcher.wrap(torch.autograd, "backward", stop)
        patcher.wrap(trainer.accelerator, "backward", stop)
        try:
            trainer.training_step(model, inputs, count_of_labels(trainer, inputs))
        except _AtBackward:
            return
