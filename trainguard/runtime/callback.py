"""The Trainer callback that starts the live guard."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import TrainerCallback

from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_ import trainer_patches
from trainguard.compat.transformers_.trainer import calling_trainer, has_callback
from trainguard.core.findings import Finding, Report, skip
from trainguard.core.masking import remember
from trainguard.core.settings import live_guard_enabled, resolve
from trainguard.engine.log import logger
from trainguard.runtime import loop_guards
from trainguard.runtime.evaluation_hooks import EvaluationHooks
from trainguard.runtime.trainer_session import TrainerSession
from trainguard.runtime.training_hooks import TrainingHooks


class TrainGuardCallback(TrainerCallback):
    """Checks every batch and every step of the Trainer that it is given to.

    `on_error` is "raise" (the default) or "warn". `select` lists the rule ids or families to run, by default all, and
    `ignore` those to turn off. `severity` maps a rule id to "error", "warning" or "note". What is not given comes from
    `[tool.trainguard]` in pyproject.toml.

    `rules` adds functions decorated with `@trainguard.rule`. `report_dir` is the folder for the report and the
    records, in place of a new one under `.trainguard/`. `record_examples=False` keeps the held-out and training rows
    that `verify` examines out of the record. `webhook` is an address to which warnings, errors and the verdict are
    posted.
    """

    def __init__(
        self,
        *,
        on_error: str | None = None,
        select: Iterable[str] | None = None,
        ignore: Iterable[str] | None = None,
        severity: Mapping[str, str] | None = None,
        rules: Iterable[Any] = (),
        report_dir: str | os.PathLike[str] | None = None,
        record_examples: bool | None = None,
        webhook: str | None = None,
    ) -> None:
        self._settings = resolve(
            on_error=on_error,
            select=select,
            ignore=ignore,
            severity=severity,
            rules=rules,
            report_dir=report_dir,
            record_examples=record_examples,
            webhook=webhook,
        )
        remember({"webhook": self._settings.webhook})
        self._enabled = live_guard_enabled()
        self._hooks: TrainingHooks | None = None
        self._idle_report = Report()
        if not self._enabled:
            skip(self._idle_report, "all", "TRAINGUARD is off")
        self._stop_waiting: Callable[[], Any] = _wait_to_be_added(self) if self._enabled else tuple
        for listener in loop_guards.callback_listeners:
            listener()

    @property
    def report(self) -> Report:
        """The findings and the verdict so far."""
        return self._idle_report if self._hooks is None else self._hooks.session.report

    def on_finding(self, finding: Finding) -> None:
        """Called once for each finding, on rank 0. Override it to pass findings on."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._connect(calling_trainer(self))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._connect(calling_trainer(self))
        if self._hooks is not None and not self._hooks.in_loop:
            self._hooks.start_training()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            self._hooks.start_epoch(kwargs.get("train_dataloader"))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            self._hooks.on_pre_optimizer_step()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None and (guard := self._hooks.session.guard) and guard.monitors.hooks["after_update"]:
            guard.monitors.send("after_update")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save and self._hooks is not None:
            self._hooks.before_checkpoint()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            self._hooks.session.log_to_trackers()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            self._hooks.after_checkpoint()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            self._hooks.end_epoch()
            if control.should_save:
                self._hooks.before_checkpoint()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            self._hooks.end_training()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a trainer gets a separate guard. It may be saved to a file, so it lacks the webhook's address."""
        settings = replace(self._settings, webhook=None)
        return {**vars(self), "_hooks": None, "_stop_waiting": tuple, "_settings": settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with suppress(ValueError, OSError):
            self._settings = replace(self._settings, webhook=resolve().webhook)

    def _connect(self, trainer: Any | None) -> None:
        if not self._enabled or (
            self._hooks is not None and trainer is not None and self._hooks.session.trainer() is trainer
        ):
            return
        if trainer is None:
            reason = "the callback cannot find its Trainer; use trainguard.attach(trainer)"
            if self._hooks is None and skip(self._idle_report, "all", reason, incomplete=True):
                logger.warning("trainguard is not checking this run: %s", reason)
            return
        self._stop_waiting()
        if self._hooks is not None:
            self._hooks.session.detach()

        weak = weakref.ref(self)  # A subclass may hold the model, which must not end up in a reference cycle.
        session = TrainerSession(trainer, self._settings, partial(_pass_on, weak), partial(_is_on, weak))
        self._hooks = TrainingHooks(session, EvaluationHooks(session))


def _pass_on(weak: "weakref.ref[TrainGuardCallback]", finding: Finding) -> None:
    if (callback := weak()) is not None:
        callback.on_finding(finding)


def _is_on(weak: "weakref.ref[TrainGuardCallback]", trainer: Any) -> bool:
    """If a trainer has several guards, only the last one runs. One that was removed does not run."""
    guards = [each for each in trainer.callback_handler.callbacks if isinstance(each, TrainGuardCallback)]
    return (callback := weak()) is not None and has_callback(trainer, callback) and guards[-1] is callback


def _wait_to_be_added(callback: TrainGuardCallback) -> Callable[[], Any]:
    """`add_callback` sends no event, and `train` loads a checkpoint before its first event. Returns the undo."""
    patcher, waiting = Patcher(), weakref.ref(callback)

    def add_callback(original: Callable[..., Any], handler: Any, callback: Any) -> None:
        original(handler, callback)
        if (guard := waiting()) is not None and callback is guard and (trainer := calling_trainer(guard)) is not None:
            guard._connect(trainer)

    trainer_patches.wrap_add_callback(patcher, add_callback)
    return weakref.finalize(callback, patcher.undo)


def attach(trainer: Any, **settings: Any) -> TrainGuardCallback:
    """Guard a Trainer that is already built. Takes the callback's settings, and returns the callback."""
    callback = TrainGuardCallback(**settings)
    trainer.add_callback(callback)
    callback._connect(trainer)
    return callback


def attach_if_unguarded(trainer: Any, **settings: Any) -> TrainGuardCallback:
    """Returns the guard that will run."""
    guards = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, TrainGuardCallback)]
    return guards[-1] if guards else attach(trainer, **settings)
