"""Wires a `Guard` into one Trainer, by wrapping the methods of that instance.

Only the two loops and the loading of a checkpoint stay wrapped. All else is wrapped while a loop runs.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.run.facts.memory import OutOfMemory
from trainguard.checks.run.facts.resuming import Resumability
from trainguard.compat.hook_lookup import missing
from trainguard.compat.models import is_out_of_memory, is_sharded
from trainguard.compat.ownership import is_user_defined, user_callback, user_method
from trainguard.compat.patcher import Patcher, WeakPatcher
from trainguard.compat.torch_.loader import is_loader_iterator, loader_behind
from trainguard.compat.transformers_ import loading, resuming
from trainguard.compat.transformers_.trainer import TRAINING_LOOP, tracker_callbacks
from trainguard.core.findings import SEVERITIES, Finding, Report, TrainGuardError
from trainguard.core.masking import remember
from trainguard.core.settings import Settings
from trainguard.distributed.group import TRAINING, calling_code
from trainguard.distributed.stalls import chosen_stall_seconds
from trainguard.engine.closing_line import closing_line
from trainguard.engine.log import logger
from trainguard.engine.report_files import ReportFiles
from trainguard.engine.reporter import Reporter
from trainguard.inspection.missing_hooks import report_missing
from trainguard.inspection.setup import TrainingObjects, read_setup
from trainguard.runtime import out_of_memory
from trainguard.runtime.guard import Guard
from trainguard.runtime.rollout_hooks import RolloutHooks

Method = Callable[..., Any]
_BEFORE_UPDATE = "on_pre_optimizer_step"


class TrainerHooks:
    def __init__(
        self, trainer: Any, settings: Settings, on_finding: Callable[[Finding], None], is_on: Callable[[Any], bool]
    ) -> None:
        chosen_stall_seconds()  # Refuses a bad value before anything is trained.
        self._trainer, self.report = weakref.ref(trainer), Report()
        self._settings, self._on_finding, self._is_on = settings, on_finding, is_on
        self._files: ReportFiles | None = None
        self.guard: Guard | None = None
        """Present while the trainer trains, evaluates or predicts."""
        self.in_loop = False
        """False in a run whose callback was added to a built Trainer, and first heard of it inside the loop."""
        self._tap = LoaderTap(None)
        self._released: Callable[[], Any] = lambda: None
        self._iterator: Any = None
        self._window: list[Any] = []
        self._exhausted = self._own_sampling = self._unfinished = self._trains = False
        self.judges_in_callback = False
        self._epoch_at_start = 0.0
        self._patcher, self._run_patcher = WeakPatcher(), Patcher()
        self._patcher.wrap(trainer, TRAINING_LOOP, self._training_loop)
        self._patcher.wrap(trainer, "evaluation_loop", self._evaluation_loop)
        self._patcher.wrap(trainer, "_load_from_checkpoint", self._load_from_checkpoint)

    @property
    def trainer(self) -> Any:
        """The trainer holds these hooks, so `del trainer` would free nothing if they held it."""
        return self._trainer()

    def detach(self) -> None:
        self._is_on = lambda trainer: False
        self._patcher.undo()

    def start_training(self) -> None:
        """Training may begin several times: with `auto_find_batch_size`, or with a new model."""
        trainer = self.trainer
        if (guard := self._start(trainer.model_wrapped, TRAINING)) is None:
            return
        self._unfinished = self._trains = True
        self._own_sampling = bool(user_method(trainer, "get_batch_samples"))
        self._hook(trainer, "get_batch_samples", self._get_batch_samples)
        self._hook(trainer, "training_step", self._training_step)
        self._hook(trainer.accelerator, "backward", guard.backward)
        self.judges_in_callback = hasattr(trainer.callback_handler, _BEFORE_UPDATE)
        if not self.judges_in_callback or user_callback(trainer, _BEFORE_UPDATE, libraries=("transformers",)):
            self._judge_after_callbacks()
        for name in ("add_callback", "remove_callback", "pop_callback"):
            self._run_patcher.wrap(trainer.callback_handler, name, self._judge_after_callbacks)
        self._run_patcher.wrap(trainer, "prediction_step", self._lone_prediction_step)
        # The loop itself can no longer be wrapped, so all that it calls is. transformers 4.57 has no `_run_epoch`.
        parts = (trainer, "_run_epoch"), (trainer, "_maybe_log_save_evaluate"), (trainer.callback_handler, "call_event")
        for owner, name in () if self.in_loop else parts:
            self._run_patcher.wrap(owner, name, self._guarded)
        self._say("is watching this run")
        guard.monitors.attach(guard.run)
        self._guarded(guard.monitors.send_rare, "start")
        self._guarded(guard.sync.sync_and_raise)

    def start_epoch(self, loader: Any) -> None:
        self._open_tap(loader)
        self._epoch_at_start = self.trainer.state.epoch or 0
        if self.guard is not None:
            self.guard.monitors.send_epoch()

    def end_epoch(self) -> None:
        whole = (self.trainer.state.epoch or 0) - self._epoch_at_start >= 1
        if whole and self.guard is not None and self.trainer.args.world_size == 1:
            self.guard.monitors.send_data_end()

    def log_counts(self) -> None:
        """They go to the trackers alone: `trainer.log` would add to the history that checkpoints keep."""
        trainer, found = self.trainer, [finding.severity for finding in self.report.findings]
        for tracker in tracker_callbacks(trainer) if self.guard is not None else ():
            counts = {f"trainguard/{level}s": found.count(level) for level in SEVERITIES}
            try:
                tracker.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=counts)
            except Exception as error:
                logger.debug("trainguard could not send its counts to %s: %r", type(tracker).__name__, error)

    def end_training(self) -> None:
        if (guard := self.guard) is not None:
            guard.reporter.split = None
            guard.monitors.send_last("end")
            guard.sync.sync_and_raise(final=True)
            self._unfinished = False
            self._finish(ended=True)

    def before_checkpoint(self) -> None:
        if self.guard is not None:
            self.guard.reporter.save_progress(page=True)

    def after_checkpoint(self) -> None:
        if (guard := self.guard) is not None:
            if is_sharded(self.trainer.model):  # All ranks save such a model, and rank 0 may take minutes longer.
                guard.sync.sync_and_raise(rare=True)
            guard.monitors.send_rare("saved")

    def _begin_files(self, *, trains: bool) -> ReportFiles | None:
        trainer, stops = self.trainer, self._settings.on_error == "raise"
        if trainer.args.process_index != 0:
            return None
        output = Path(trainer.args.output_dir)
        if self._files is None or self._files.output != output:
            self._files = ReportFiles(output, self._settings.report_dir)
        if trains:
            step, checkpoint = trainer.state.global_step, resuming.running_resume(trainer)
            self._files.begin("training", stops_on_error=stops, resumed_at=step, checkpoint=checkpoint)
        else:
            self._files.begin("evaluation", stops_on_error=stops)
        return self._files

    def _start(self, model: Any, occasion: str) -> Guard | None:
        self._finish(ended=False)
        if not self._is_on(self.trainer):
            return None
        trainer, files = self.trainer, self._begin_files(trains=occasion == TRAINING)
        reporter = Reporter(self._settings, self.report, live=True, files=files, on_finding=self._on_finding)
        remember(vars(trainer.args))
        objects = TrainingObjects(trainer.accelerator, model, trainer.optimizer, trainer)
        self.guard = Guard.create(reporter, objects, partial(read_setup, trainer), occasion)
        if self.guard is not None:
            self.guard.open(model, occasion)
            if reporter.setup.generates:
                with reporter.catch_internal("batch"):
                    RolloutHooks(self.guard, self._run_patcher)
        return self.guard

    def _finish(self, *, ended: bool) -> None:
        if not ended and self.report.verdict == "fail":
            self.log_counts()
        guard, self.guard = self.guard, None
        self._open_tap(None)
        self._run_patcher.undo()
        self._run_patcher = Patcher()
        if guard is not None:
            guard.monitors.close()
            guard.close(ended=ended and not self._unfinished)  # No evaluation completes an interrupted training.
            self._released = guard.release()
            trained, self._trains = self._trains, False
            if trained and self._files is not None:
                self._say(closing_line(self._files, can_verify=ended))

    def _hook(self, owner: Any, name: str, around: Method) -> None:
        self._run_patcher.wrap(owner, name, around if self.in_loop else partial(self._guarded, around))

    def _guarded(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        """An exception ends the run. This goes around the training loop, or if it is too late for that, its parts."""
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            try:
                self._explain_exit(error, self._tap, ends_run=True)
            finally:
                self._finish(ended=False)
            raise

    def _say(self, text: str) -> None:
        if self.trainer.args.process_index == 0:
            logger.info("trainguard %s", text)

    def _open_tap(self, loader: Any) -> None:
        self._tap.close()
        self._tap, self._iterator, self._exhausted = LoaderTap(loader if self.guard else None), None, False
        self._window = []

    def _load_from_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """It comes before the loop, so its failure is explained beside the exception."""
        try:
            return original(*args, **kwargs)
        except Exception:
            reporter = Reporter(self._settings, self.report, live=True, on_finding=self._on_finding)
            if self._is_on(self.trainer) and args and self.trainer.args.process_index == 0:
                with reporter.catch_internal(Resumability):
                    reporter.emit(resuming.read_resumability(self.trainer, Path(args[0])))
                    reporter.flush()
            raise

    def _training_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        def after_callbacks(begin: Method, *args: Any, **kwargs: Any) -> Any:
            control = begin(*args, **kwargs)
            self.start_training()  # Only now, as a callback may still change the model.
            return control

        self._note_loaded()
        self.in_loop = True
        try:
            with Patcher() as patcher:
                if not patcher.wrap(self.trainer.callback_handler, "on_train_begin", after_callbacks):
                    report_missing(Reporter(self._settings, self.report), missing({"trainer"}, self.trainer))
                output = self._guarded(original, *args, **kwargs)
        finally:
            self.in_loop = False
            self._finish(ended=False)
        if self._released() is not None:  # A cycle is left, such as a caught exception makes with its frames.
            gc.collect()
        return output

    def _note_loaded(self) -> None:
        """Either loop may begin by sharding the model."""
        with suppress(Exception):  # The rules that need it are then listed as skipped.
            if self.trainer.is_fsdp_enabled or is_sharded(self.trainer.model):
                loading.note_loaded(self.trainer.model)

    def _explain_exit(self, error: BaseException, tap: LoaderTap, *, ends_run: bool) -> None:
        """A batch may have failed to build, or its pass has. Or a collective has, for another rank's diagnosis."""
        if self.guard is not None and isinstance(error, Exception) and not isinstance(error, TrainGuardError):
            self.guard.has_lost_device(error)
            if (failed := tap.failure(error)) is not None:
                self.guard.checker.check(failed)
            if (step := self.guard.failed_step) is not None and step.is_behind(error):
                step.build = step.build or tap.builder()
                if ends_run:
                    step.report(self.guard.reporter, self.guard.run.dry_run)
            if ends_run and is_out_of_memory(error):
                with self.guard.reporter.catch_internal(OutOfMemory):
                    out_of_memory.explain(self.guard, error, self.guard.batch, self.guard.batch_split)
            self.guard.sync.raise_without_sync(error)

    def _get_batch_samples(self, original: Method, iterator: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        if (guard := self.guard) is None:
            return original(iterator, count, *args, **kwargs)
        if iterator is not self._iterator:
            if (loader := loader_behind(iterator)) is not None:
                self._open_tap(loader)
            elif not is_loader_iterator(iterator):
                self._tap.transparent = False
            self._iterator = iterator
        tap, inputs = self._tap, []
        batches: list[CollatedBatch] = []
        trainer: Any = self._trainer()
        guard.reporter.step, guard.reporter.split = trainer.state.global_step + 1, "train"
        if self._own_sampling:  # It gets the loader's own iterator, and what it makes of that is judged.
            result = original(iterator, count, *args, **kwargs)
            drawn = result[0] if isinstance(result, tuple) and result and type(result[0]) is list else []
            if drawn:
                guard.check_batches([tap.claim(batch, in_order=False) for batch in drawn])
            return result
        while len(batches) < count and (collated := tap.take(iterator)) is not None:
            batches.append(collated)
            inputs.append(collated.inputs)
            if collated.error is not None:
                break
        # The original gathers from all ranks, and the vote costs least right after that. A rank that is about to stop
        # joins the gather with its previous batches. Where there are none, the vote comes first.
        previous, self._window = self._window, inputs
        if previous and batches and guard.run.consistency is not None and not tap.dispatched:
            return guard.check_batches(
                batches, before_vote=lambda sound: original(iter(inputs if sound else previous), count, *args, **kwargs)
            )
        # Ranks may run out of batches at different times, so an empty window has no vote, unless rank 0 loads for all
        # and may be the only one to know why.
        if batches or (tap.dispatched and not self._exhausted):
            guard.check_batches(batches)
        self._exhausted = not batches
        return original(iter(inputs), count, *args, **kwargs)

    def _training_step(self, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (guard := self.guard) is None or guard.in_step:
            return original(model, inputs, *args, **kwargs)
        if id(inputs) not in guard.checked:  # The user's own loop has drawn or changed it, perhaps on this rank alone.
            guard.reporter.step, guard.reporter.split = self.trainer.state.global_step + 1, "train"
            guard.check_batches([self._tap.claim(inputs, in_order=False)], vote=False, further=True)
        return _step(guard, original, model, inputs, *args, **kwargs)

    def _lone_prediction_step(self, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The user's own evaluation may call it outside `evaluation_loop`, perhaps on this rank alone."""
        if (guard := self.guard) is None or guard.in_step:
            return original(model, inputs, *args, **kwargs)
        reporter, occasion = guard.reporter, (guard.reporter.step, guard.reporter.split)
        reporter.step, reporter.split = self.trainer.state.global_step or None, "eval"
        try:
            with guard.aside():
                guard.check_batches([LoaderTap(None).claim(inputs)], vote=False)
                return _step(guard, original, model, inputs, *args, **kwargs)
        finally:
            reporter.step, reporter.split = occasion

    def _judge_after_callbacks(self, change_callbacks: Method = tuple, /, *args: Any, **kwargs: Any) -> Any:
        """A callback may repair the gradients, so where one may see them, the update is judged after them all."""
        self.judges_in_callback = False
        self._hook(self.trainer.callback_handler, _BEFORE_UPDATE, self._before_update)
        return change_callbacks(*args, **kwargs)

    def _before_update(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        if self.guard is not None:
            self.guard.before_update()
        return control

    def _evaluation_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        alone, caller = self.guard is None, calling_code()
        if alone:
            self._note_loaded()
        if (guard := self._start(self.trainer.model, caller) if alone else self.guard) is None or guard.in_step:
            return original(*args, **kwargs)
        reporter, stock, stepped = guard.reporter, not is_user_defined(original), False
        # The user's own loop may take other batches on each rank, and any code may call the stock one on a single rank.
        together = guard.sync.ranks.size == 1 or (stock and guard.sync.ranks.all_arrive(caller))
        loader = args[0] if args else kwargs.get("dataloader")
        description = args[1] if len(args) > 1 else kwargs.get("description")
        occasion, coverage = (reporter.step, reporter.split), reporter.report.coverage
        counted = coverage.batches, coverage.rows, coverage.tokens
        reporter.step = None if alone else self.trainer.state.global_step or None
        reporter.split = "test" if description == "Prediction" else "eval"

        def prediction_step(step: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal stepped
            if guard.in_step:
                return step(model, inputs, *args, **kwargs)
            if not stepped:  # The batches that were checked early come here too, and count once.
                stepped, (coverage.batches, coverage.rows, coverage.tokens) = True, counted
            guard.check_batches([tap.claim(inputs, in_order=stock)], vote=together)
            return _step(guard, step, model, inputs, *args, **kwargs)

        def check_early(collated: CollatedBatch) -> bool:
            """For a loop of the user's that never calls `prediction_step`."""
            if stock or stepped or collated.error is not None:
                return False
            with reporter.catch_internal("batch"):
                guard.checker.check(collated, will_pass=False)
            if reporter.pending.fatal:
                guard.sync.raise_without_sync()
            return True

        tap, ended = LoaderTap(loader, check_early), False
        try:
            with guard.aside(), Patcher() as patcher:
                patcher.wrap(self.trainer, "prediction_step", prediction_step)
                output = original(*args, **kwargs)
            if together:
                guard.sync.sync_and_raise(final=alone)
            else:
                guard.sync.share()
            ended = True
        except Exception as error:
            self._explain_exit(error, tap, ends_run=alone)
            raise
        finally:
            tap.close()
            reporter.step, reporter.split = occasion
            if alone:
                self._finish(ended=ended)
        return output


def _step(guard: Guard, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    guard.begin(inputs)
    try:
        result = original(model, inputs, *args, **kwargs)
    except BaseException as error:
        guard.fail(error)
        raise
    guard.in_step = False
    if guard.in_forward is not None:
        guard.end_forward()
    return result
