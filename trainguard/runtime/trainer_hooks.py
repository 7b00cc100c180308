"""Wires a `Guard` into one Trainer, by wrapping the methods of that instance."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainguard.batches.loader_tap import Delivery, LoaderTap
from trainguard.compat.torch_.loader import loader_behind
from trainguard.compat.transformers_.trainer import TRAINING_LOOP, Patches
from trainguard.distributed.group import Ranks
from trainguard.distributed.stalls import chosen_stall_seconds
from trainguard.engine.errors import internal_error
from trainguard.engine.log import logger
from trainguard.engine.reporter import Reporter
from trainguard.engine.rule_set import RuleSet
from trainguard.findings import Finding, Report, TrainGuardError, skip
from trainguard.monitors import Run
from trainguard.render.text import printable, summary_line
from trainguard.runtime.guard import Guard
from trainguard.runtime.trackers import send_counts
from trainguard.runtime.trainer_parts import read_setup, rehearsal_for
from trainguard.settings import Settings

Method = Callable[..., Any]


class TrainerHooks:
    def __init__(
        self, trainer: Any, settings: Settings, on_finding: Callable[[Finding], None], is_on: Callable[[], bool]
    ) -> None:
        chosen_stall_seconds()  # Refuses a bad value before anything is trained.
        self.trainer, self.report = trainer, Report()
        self._settings, self._on_finding, self._is_on = settings, on_finding, is_on
        self._guard: Guard | None = None
        """Present while the trainer trains, evaluates or predicts."""
        self._installed_on: Any = None
        self._feed: LoaderTap | None = None
        self._source: Any = None
        self._ahead: deque[Any] = deque()
        self._exhausted = self._in_loop = False
        self._epoch_at_start = 0.0
        self._patches, self._run_patches = Patches(), Patches()
        for name, around in (
            (TRAINING_LOOP, self._training_loop),
            ("get_batch_samples", self._get_batch_samples),
            ("training_step", self._step),
            ("evaluation_loop", self._evaluation_loop),
            ("prediction_step", self._step),
        ):
            if not self._patches.wrap(trainer, name, around):
                skip(self.report, "batch", reason := f"this Trainer has no {name} to hook", gap=True)
                logger.warning("trainguard cannot check everything: %s", reason)

    def detach(self) -> None:
        self._is_on = lambda: False
        self._patches.undo()

    def start(self) -> None:
        """Begin a run. Training may begin several times: with `auto_find_batch_size`, or with a new model."""
        self.finish(ended=False)
        if not self._is_on():
            return
        trainer = self.trainer
        ledger = Reporter(
            self.report,
            Ranks(alone=trainer.args.world_size == 1),
            raises=self._settings.on_error == "raise",
            folder=Path(trainer.args.output_dir) / "_trainguard",
            on_finding=self._on_finding,
        )
        try:
            judge = RuleSet(self._settings, read_setup(trainer))
            guard = Guard(judge, ledger, rehearsal_for(trainer))
        except Exception as error:
            ledger.skip(internal_error("batch", error))
            ledger.close(ended=False)
            return
        self._guard = guard
        self._run_patches.wrap(trainer.accelerator, "backward", guard.backward)
        ledger.open()
        ledger.watch_for_stalls(judge, lambda: (guard.step, guard.split))
        guard.feed(judge.setup)

    def start_training(self) -> None:
        self.start()
        if (guard := self._guard) is not None:
            self._install(guard, self.trainer.model_wrapped)
            self._say(guard, "is watching this run")
            trainer = self.trainer
            guard.observers.attach(Run(trainer.accelerator, trainer.model_wrapped, trainer.optimizer, trainer))
            guard.observers.send("start")
            with self._finishing_on_error():
                guard.ledger.settle()

    def start_epoch(self, loader: Any) -> None:
        self._open_feed(loader)
        self._epoch_at_start = self.trainer.state.epoch or 0
        self.send("epoch")

    def end_epoch(self) -> None:
        whole = (self.trainer.state.epoch or 0) - self._epoch_at_start >= 1
        if whole and self.trainer.args.world_size == 1:
            self.send("data_end")

    def log_counts(self) -> None:
        if self._guard is not None:
            send_counts(self.trainer, self.report)

    def send(self, event: str) -> None:
        if self._guard is not None:
            self._guard.observers.send(event)

    def before_update(self) -> None:
        if self._guard is not None:
            with self._finishing_on_error():
                self._guard.before_update()

    def _open_feed(self, loader: Any) -> None:
        self._close_feed()
        if self._guard is not None:
            self._feed = LoaderTap(loader)

    @contextmanager
    def _finishing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._finish_if_unwrapped()
            raise

    def _finish_if_unwrapped(self) -> None:
        """A callback that is added to a built Trainer first hears of it inside the loop, too late to wrap that."""
        if not self._in_loop:
            self.finish(ended=False)

    def end_training(self) -> None:
        if (guard := self._guard) is not None:
            guard.split = None
            guard.observers.send("end")
            with self._finishing_on_error():
                guard.ledger.settle(final=True)
            self.finish(ended=True)
            self._say(guard, f"{summary_line(self.report)}; report in {printable(str(guard.ledger.folder))}")

    def finish(self, *, ended: bool) -> None:
        if not ended and self.report.verdict == "fail":
            self.log_counts()
        guard, self._guard, self._installed_on = self._guard, None, None
        self._close_feed()
        self._run_patches.undo()
        if guard is not None:
            guard.remove()
            guard.ledger.close(ended=ended)

    def _say(self, guard: Guard, text: str) -> None:
        if guard.ledger.ranks.rank == 0:
            logger.info("trainguard %s", text)

    def _install(self, guard: Guard, model: Any) -> None:
        if model is not self._installed_on:
            self._installed_on = model
            with guard.contained("batch"):
                guard.install(model)

    def _close_feed(self) -> None:
        if self._feed is not None:
            self._feed.close()
        self._feed, self._source, self._exhausted = None, None, False
        self._ahead.clear()

    def _training_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._in_loop = True
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._explain_exit(error)
            raise
        finally:
            self._in_loop = False
            self.finish(ended=False)

    def _explain_exit(self, error: Exception) -> None:
        """A collective fails when another rank has stopped, and that rank's diagnosis is the cause."""
        if self._guard is not None and not isinstance(error, TrainGuardError):
            self._guard.ledger.abandon(error)

    def _get_batch_samples(self, original: Method, iterator: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        if (guard := self._guard) is None:
            return original(iterator, count, *args, **kwargs)
        if iterator is not self._source:
            if (loader := loader_behind(iterator)) is not None or self._feed is None:
                self._open_feed(loader)
            self._source = iterator
        feed = self._feed
        assert feed is not None
        deliveries: list[Delivery] = []
        while len(deliveries) + len(self._ahead) < count and (delivery := feed.take(iterator)) is not None:
            deliveries.append(delivery)
            if delivery.error is not None:
                break
        guard.step, guard.split = self.trainer.state.global_step + 1, "train"
        # The vote comes first, because the original gathers from all ranks. Ranks may run out of batches at different
        # times, so an empty window has none, unless rank 0 loads for all and may be the only one to know why.
        if deliveries or (feed.dispatched and not self._exhausted):
            try:
                guard.admit(deliveries)
            except BaseException:
                self._finish_if_unwrapped()
                raise
        self._exhausted = not deliveries
        self._ahead.extend(delivery.batch for delivery in deliveries)
        return original(self._drain(feed, iterator), count, *args, **kwargs)

    def _drain(self, feed: LoaderTap, iterator: Any) -> Iterator[Any]:
        while self._ahead:
            yield self._ahead.popleft()
        while (delivery := feed.take(iterator)) is not None:
            if delivery.error is not None:
                raise delivery.error
            yield delivery.batch

    def _step(self, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (guard := self._guard) is None:
            return original(model, inputs, *args, **kwargs)
        guard.begin(inputs)
        try:
            result = original(model, inputs, *args, **kwargs)
        except BaseException as error:
            try:
                guard.fail(error)
            finally:
                self._finish_if_unwrapped()
            raise
        guard.end()
        return result

    def _evaluation_loop(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        alone = self._guard is None
        if alone:
            self.start()
        if (guard := self._guard) is None:
            return original(*args, **kwargs)
        loader, args = (args[0], args[1:]) if args else (kwargs.pop("dataloader"), args)
        description = args[0] if args else kwargs.get("description")
        occasion = guard.step, guard.split
        guard.step = None if alone else self.trainer.state.global_step or None
        guard.split = "test" if description == "Prediction" else "eval"
        if alone:
            self._install(guard, self.trainer.model)
        ended = False
        try:
            output = original(_Watched(loader, lambda: self._evaluation_batches(guard, loader)), *args, **kwargs)
            guard.ledger.settle(final=alone)
            ended = True
        except Exception as error:
            self._explain_exit(error)
            raise
        finally:
            self.trainer.callback_handler.eval_dataloader = loader
            guard.step, guard.split = occasion
            if alone:
                self.finish(ended=ended)
        return output

    def _evaluation_batches(self, guard: Guard, loader: Any) -> Iterator[Any]:
        feed = LoaderTap(loader)
        try:
            iterator = iter(loader)
            while (delivery := feed.take(iterator)) is not None:
                guard.admit([delivery])
                yield delivery.batch
            if feed.dispatched:
                guard.admit([])
        finally:
            feed.close()


class _Watched:
    """Stands in for an evaluation loader."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._loader.__class__
