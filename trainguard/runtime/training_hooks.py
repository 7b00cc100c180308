"""Connects a `Guard` to a Trainer's training loop, by wrapping methods of that instance."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.run.facts.resuming import Resumability
from trainguard.compat import accelerate_, state_loading
from trainguard.compat.hook_lookup import missing
from trainguard.compat.models import is_sharded
from trainguard.compat.ownership import user_callback, user_method
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.loader import is_loader_iterator, loader_behind
from trainguard.compat.transformers_ import resuming, trainer_patches
from trainguard.distributed.group import TRAINING
from trainguard.inspection.missing_hooks import report_missing
from trainguard.runtime.evaluation_hooks import EvaluationHooks
from trainguard.runtime.guard import Guard, Method
from trainguard.runtime.trainer_session import TrainerSession
from trainguard.runtime.usual_steps import UsualSteps


class TrainingHooks:
    def __init__(self, session: TrainerSession, evaluation: EvaluationHooks) -> None:
        self.session, self._evaluation = session, evaluation
        self.in_loop = False
        """Whether the training loop runs inside its wrapper. It does not if the callback was added too late."""
        self.on_pre_optimizer_step: Callable[[], Any] = tuple
        """Checks the gradients, if that event of the guard's own callback is the place for it."""
        self._usual: UsualSteps | None = None
        self._tap = LoaderTap(None)
        self._iterator: Any = None
        self._previous_inputs: list[Any] = []
        self._loader_exhausted = self._custom_sampling = False
        self._epoch_at_start = 0.0
        trainer_patches.wrap_training_loop(session.permanent_patcher, session.trainer(), self._training_loop)
        trainer_patches.wrap_checkpoint_loading(session.permanent_patcher, session.trainer(), self._load_checkpoint)

    def start_training(self) -> None:
        """Training may begin several times: with `auto_find_batch_size`, or with a new model."""
        session, trainer = self.session, self.session.trainer()
        if (guard := session.start(trainer.model_wrapped, TRAINING)) is None:
            return
        session.on_finish.callback(self._open_tap, None)
        session.on_finish.callback(self._release_steps)
        patcher = session.run_patcher
        self._usual = usual = UsualSteps(guard, partial(self._check_unseen_batch, guard))
        self._custom_sampling = bool(user_method(trainer, "get_batch_samples"))
        trainer_patches.wrap_batch_sampling(patcher, trainer, self._as_hook(self._get_batch_samples))
        trainer_patches.wrap_training_step(patcher, trainer, self._as_hook(usual.run_step))
        accelerate_.wrap_backward(patcher, trainer.accelerator, self._as_hook(usual.backward))
        event = trainer_patches.BEFORE_UPDATE
        self.on_pre_optimizer_step = usual.before_update
        if not hasattr(trainer.callback_handler, event) or user_callback(trainer, event, libraries=("transformers",)):
            self._check_update_after_callbacks()
        trainer_patches.wrap_callback_changes(patcher, trainer, self._check_update_after_callbacks)
        self._evaluation.watch_direct_steps()
        if not self.in_loop:  # It is too late to wrap the loop itself.
            trainer_patches.wrap_training_loop_parts(patcher, trainer, self._finishing_on_error)
        session.log("is watching this run")
        guard.monitors.attach(guard.run)
        self._finishing_on_error(guard.monitors.send_rare, "start")
        self._finishing_on_error(guard.sync.sync_and_raise)

    def start_epoch(self, loader: Any) -> None:
        self._open_tap(loader)
        self._epoch_at_start = self.session.trainer().state.epoch or 0
        if (guard := self.session.guard) is not None:
            guard.monitors.send_epoch()

    def end_epoch(self) -> None:
        trainer, guard = self.session.trainer(), self.session.guard
        is_complete = (trainer.state.epoch or 0) - self._epoch_at_start >= 1
        if is_complete and guard is not None and trainer.args.world_size == 1:
            guard.monitors.send_data_end()

    def end_training(self) -> None:
        if (guard := self.session.guard) is not None:
            with guard.reporter.at(guard.reporter.step, None):
                guard.monitors.send_last("end")
                guard.sync.sync_and_raise(final=True)
                self.session.finish(ended=True)

    def before_checkpoint(self) -> None:
        if (guard := self.session.guard) is not None:
            guard.reporter.save_progress(page=True)

    def after_checkpoint(self) -> None:
        if (guard := self.session.guard) is not None:
            if is_sharded(self.session.trainer().model):  # All ranks save it, and rank 0 may take minutes longer.
                guard.sync.sync_and_raise(rare=True)
            guard.monitors.send_rare("saved")

    def _as_hook(self, around: Method) -> Method:
        return around if self.in_loop else partial(self._finishing_on_error, around)

    def _finishing_on_error(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        """An exception ends the run. This wraps the training loop or, if it is too late for that, its parts."""
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            try:
                if self._usual is not None:
                    self._usual.hand_over()
                self.session.explain_exception(error, self._tap, ends_run=True)
            finally:
                self.session.finish(ended=False)
            raise

    def _release_steps(self) -> None:
        usual, self._usual, self.on_pre_optimizer_step = self._usual, None, tuple
        if usual is not None:
            usual.close()

    def _open_tap(self, loader: Any) -> None:
        self._tap.close()
        self._tap = LoaderTap(loader if self.session.guard else None)
        self._iterator, self._loader_exhausted, self._previous_inputs = None, False, []

    def _load_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """It runs before there is a guard, so the cause of a failure is logged and the exception is left as it is."""
        try:
            return original(*args, **kwargs)
        except Exception as error:
            trainer, reporter = self.session.trainer(), self.session.new_reporter()
            self.session.expect_verdict()
            if self.session.is_on(trainer) and args and trainer.args.process_index == 0:
                with reporter.catch_internal(Resumability):
                    reporter.emit(resuming.read_resumability(trainer, Path(args[0])))
                    reporter.flush()
            self.session.post_verdict(error)
            raise

    def _training_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        def on_train_begin(send_event: Method, *args: Any, **kwargs: Any) -> Any:
            control = send_event(*args, **kwargs)
            self.start_training()  # After all callbacks, as one may still change the model.
            return control

        session = self.session
        session.note_loaded_weights()
        session.expect_verdict()
        self.in_loop = True
        try:
            with Patcher() as patcher:
                if kwargs.get("resume_from_checkpoint"):
                    state_loading.watch_trainer(patcher, session.trainer())
                if not trainer_patches.wrap_train_begin(patcher, session.trainer(), on_train_begin):
                    report_missing(session.new_reporter(), missing({"trainer"}, session.trainer()))
                output = self._finishing_on_error(original, *args, **kwargs)
        finally:
            self.in_loop = False
            session.finish(ended=False)
            session.post_verdict(sys.exception())
        if session.released_run() is not None:  # A cycle is left, as between a caught exception and its frames.
            gc.collect()
        return output

    def _get_batch_samples(self, original: Method, iterator: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        if (guard := self.session.guard) is None or (usual := self._usual) is None:
            return original(iterator, count, *args, **kwargs)
        step, taken = guard.run.trainer.state.global_step + 1, None
        may_be_usual = guard.monitors.usual_steps_left and count == 1 and iterator is self._iterator
        if (
            may_be_usual
            and not self._custom_sampling
            and (taken := self._tap.take(iterator))
            and usual.takes(taken, step)
        ):
            return original(iter([taken.inputs]), count, *args, **kwargs)
        if usual.current is not None:
            usual.hand_over()
        if iterator is not self._iterator:
            if (loader := loader_behind(iterator)) is not None:
                self._open_tap(loader)
            elif not is_loader_iterator(iterator):
                self._tap.transparent = False
            self._iterator = iterator
        tap, inputs = self._tap, []
        batches: list[CollatedBatch] = []
        guard.reporter.step, guard.reporter.split = step, "train"
        if self._custom_sampling:  # The override gets the loader's real iterator, and its result is checked.
            result = original(iterator, count, *args, **kwargs)
            drawn = result[0] if isinstance(result, tuple) and result and type(result[0]) is list else []
            if drawn:
                guard.check_batches([tap.claim(batch, in_order=False) for batch in drawn])
            return result
        while len(batches) < count and (collated := taken or tap.take(iterator)) is not None:
            batches.append(collated)
            inputs.append(collated.inputs)
            if collated.error is not None:
                break
        # The original gathers from all ranks, and the vote is cheapest right after that. A rank that is about to stop
        # joins the gather with its previous batches. In an epoch's first step there are none, so the vote comes first.
        previous, self._previous_inputs = self._previous_inputs, [] if guard.run.consistency is None else inputs
        if previous and batches and not tap.dispatched:
            return guard.check_batches(
                batches, before_vote=lambda valid: original(iter(inputs if valid else previous), count, *args, **kwargs)
            )
        # Ranks may run out of batches at different times, so there is no vote without batches. The exception is when
        # rank 0 loads for all ranks, as it may be the only one to know why the loader has stopped.
        if batches or (tap.dispatched and not self._loader_exhausted):
            guard.check_batches(batches)
        self._loader_exhausted = not batches
        return original(iter(inputs), count, *args, **kwargs)

    def _check_unseen_batch(self, guard: Guard, inputs: Any) -> None:
        """A custom loop has loaded or changed the batch, possibly on this rank only."""
        guard.reporter.step, guard.reporter.split = guard.run.trainer.state.global_step + 1, "train"
        guard.check_batches([self._tap.claim(inputs, in_order=False)], vote=False, same_step=True)

    def _check_update_after_callbacks(self, change_callbacks: Method = tuple, /, *args: Any, **kwargs: Any) -> Any:
        """A custom callback may repair the gradients, so if there can be one, they are checked after all callbacks."""
        session, self.on_pre_optimizer_step = self.session, tuple
        trainer_patches.wrap_before_update(session.run_patcher, session.trainer(), self._as_hook(self._before_update))
        return change_callbacks(*args, **kwargs)

    def _before_update(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        if self._usual is not None:
            self._usual.before_update()
        return control
