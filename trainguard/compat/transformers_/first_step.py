"""The first training step as far as its loss, for a dry run. Needed while Trainer offers none (transformers 5.27)."""

import copy
from collections.abc import Callable
from math import ceil
from typing import Any, NoReturn

import torch

from trainguard.compat.ownership import user_method
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.trainer import TRAINING_LOOP, count_of_labels, tracker_callbacks

_PLACEHOLDER_MAX_STEPS = 1000
"""A loss may read `max_steps`, but the value does not matter in the first step."""
OPENING_EVENTS = ("on_train_begin", "on_epoch_begin", "on_step_begin")


def has_custom_loop(trainer: Any) -> bool:
    return user_method(trainer, TRAINING_LOOP, "_run_epoch", "get_batch_samples") is not None


def set_state(trainer: Any) -> None:
    """Fills in `trainer.state` as it is in the first epoch. `train` will create a new one."""
    args, state = trainer.args, trainer.state
    if not state.max_steps:
        state.epoch, state.num_train_epochs = 0, ceil(args.num_train_epochs)
        state.max_steps = args.max_steps if args.max_steps > 0 else _PLACEHOLDER_MAX_STEPS


def send_begin_events(trainer: Any) -> None:
    """Sends `on_train_begin`, `on_epoch_begin` and `on_step_begin` to the custom callbacks, once."""
    if vars(trainer).get("_trainguard_sent_begin_events"):
        return
    handler, trackers = copy.copy(trainer.callback_handler), tracker_callbacks(trainer)
    own = [each for each in handler.callbacks if user_method(each, *OPENING_EVENTS)]
    handler.callbacks = [each for each in own if each not in trackers]
    if handler.callbacks and trainer.train_dataset is not None:
        handler.train_dataloader = trainer.get_train_dataloader()
    handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
    for event in OPENING_EVENTS:
        trainer.control = getattr(type(handler), event)(handler, trainer.args, trainer.state, trainer.control)
    trainer._trainguard_sent_begin_events = True


def begin(trainer: Any, needs_values: Callable[[Exception], bool]) -> None:
    """Give the trainer the state, the optimizer and the callbacks' preparations that its first step would find."""
    if not trainer.is_in_train:
        trainer.is_in_train = True
        set_state(trainer)
        try:
            trainer.create_optimizer_and_scheduler(trainer.state.max_steps)
        except Exception as error:
            if not needs_values(error):
                raise
            # Building an 8-bit optimizer reads the weights' addresses. The dry run ends before any update.
            trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), trainer.args.learning_rate)
            trainer.create_scheduler(trainer.state.max_steps, trainer.optimizer)
        send_begin_events(trainer)


def enable_checkpointing(trainer: Any, *, always: bool) -> None:
    """As `train` does. With `always`, whether or not the arguments ask for it."""
    model, (is_on, options) = trainer.model, checkpointing(trainer.args)
    if not (is_on or always):
        return
    options = {"use_reentrant": False} | options
    options.pop("offload", None)
    layers = {"every_n_layers": options.pop("every_n_layers")} if "every_n_layers" in options else {}
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options, **layers)


def checkpointing(args: Any) -> tuple[bool, dict[str, Any]]:
    """Whether it is on, and its options. Their names have changed in Transformers 5."""
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    return bool(getattr(args, name)), dict(getattr(args, f"{name}_kwargs") or {})


class _AtBackward(BaseException):
    """Ends the step. `except Exception` does not catch it."""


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
