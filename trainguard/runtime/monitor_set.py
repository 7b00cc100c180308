"""Creates the monitors, and calls each of their hooks until it returns `DONE` or raises."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from trainguard.checks import FAMILIES
from trainguard.checks.monitor import DONE, WAKE, Evaluation, Monitor, Run, UsualStep
from trainguard.checks.user_rules import UserRuleMonitor
from trainguard.compat.torch_.devices import host_as_default
from trainguard.core.facts.batch import Batch
from trainguard.core.findings import TrainGuardError
from trainguard.engine.reporter import Reporter
from trainguard.inspection.batch import copy_to
from trainguard.inspection.supervision import text_columns
from trainguard.isolation.dry_run import is_isolated
from trainguard.runtime.late_import import preserve_rng_state

# Label bugs come from code, so they show in most batches. After the first batches, a live run is only sampled.
OPENING_BATCHES, SAMPLED_EVERY = 64, 16

_IN_EACH_STEP = ("batch", "forward", "after_backward", "after_update")
_NOT_HOOKS = ("__init__", "contained", "prepare", "read_weights", "can_wait")
_HOOKS = [name for name, member in vars(Monitor).items() if callable(member) and name not in _NOT_HOOKS]


def _monitor_classes(reporter: Reporter) -> list[type[Monitor]]:
    """A family that cannot be imported, as with a broken library, is reported as skipped."""
    found: list[type[Monitor]] = []
    for family in FAMILIES:
        with reporter.catch_internal(family):
            found += _of_family(family)
    return [*found, UserRuleMonitor]


@cache
def _of_family(family: str) -> tuple[type[Monitor], ...]:
    with preserve_rng_state():
        return tuple(import_module(name).MONITORS) if find_spec(name := f"trainguard.checks.{family}.monitors") else ()


class MonitorSet:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.attached = False
        self._monitors: list[Monitor] = []
        self.hooks: dict[str, tuple[Callable[..., Any], ...]] = dict.fromkeys(_HOOKS, ())
        self._each_epoch: tuple[Callable[..., Any], ...] = ()
        self._each_evaluation: tuple[Callable[..., Any], ...] = ()
        self.evaluation: Evaluation | None = None
        """The one that has begun and not ended."""
        self._step_may_write = not reporter.setup.library_pass
        self.batches = 0
        self._default_device = host_as_default()
        self._samples: list[tuple[Batch, int | None]] = []
        self.usual_steps_left = 0
        """How many more steps may do without the monitors. Any call of `send` ends that."""
        self.usual_steps: list[UsualStep] = []
        """The steps that did so, until they are sent to `catch_up`."""

    def attach(self, run: Run) -> None:
        self.attached = True
        self._reporter.start_monitoring()
        for kind in _monitor_classes(self._reporter):
            for fact_type, reason in () if self._reporter.live else kind.live_only_facts.items():
                self._reporter.leave_to_run(reason, fact_type)
            if kind.live_only and not self._reporter.live:
                self._reporter.leave_to_run(kind.live_only, *kind.facts)
            elif self._reporter.wants(*kind.facts):
                self._create(kind, run)
        self._each_epoch = self.hooks["forward"]
        self.hooks["after_update"] += (self._after_first_update,)

    def attach_for_evaluation(self, run: Run) -> None:
        """For an evaluation outside training."""
        for kind in _monitor_classes(self._reporter):
            if kind.without_training and self._reporter.wants(*kind.facts):
                self._create(kind, run)

    def read_weights(self, run: Run) -> None:
        """Before a fork whose child will `attach`."""
        for kind in _monitor_classes(self._reporter):
            if kind.read_weights is not Monitor.read_weights and self._reporter.wants(*kind.facts):
                with self._reporter.catch_internal(*kind.facts):
                    run.readings[kind] = kind(run, self._reporter).read_weights()

    def send(self, name: str, *args: Any) -> None:
        self.usual_steps_left = 0
        if self.usual_steps:
            steps, self.usual_steps = self.usual_steps, []
            self.send("catch_up", steps)
        for hook in self.hooks[name]:
            try:
                if (answer := hook(*args)) is DONE:
                    self.hooks[name] = tuple(other for other in self.hooks[name] if other is not hook)
                elif answer is WAKE:
                    self._wake(hook.__self__)  # type: ignore[attr-defined]
            except TrainGuardError:
                raise
            except Exception as error:
                self._turn_off(hook.__self__, error)  # type: ignore[attr-defined]
                if not self.hooks[name]:
                    return

    def allow_usual_steps(self) -> None:
        """Before an update: lets the steps up to the next sampled batch do without the monitors, if all can wait."""
        hooks = self.hooks
        if self.batches > OPENING_BATCHES and not any(map(hooks.get, _IN_EACH_STEP)):
            steps = -(self.batches + 1) % SAMPLED_EVERY if hooks["loss"] else 0
            for monitor in set(map(attrgetter("__self__"), hooks["loss"] + hooks["before_update"])):
                steps = steps and min(steps, monitor.can_wait())
            self.usual_steps_left = steps

    def stop(self) -> None:
        """From now on the monitors only undo their patches."""
        self.hooks = {
            name: hooks if name in ("catch_up", "pause", "close") else () for name, hooks in self.hooks.items()
        }
        self._each_epoch, self._each_evaluation, self._samples = (), (), []

    def send_rare(self, name: str, *args: Any) -> None:
        """For hooks that do not run in a usual step. Tensors that they create default to the CPU."""
        with host_as_default():
            self.send(name, *args)

    def send_batch(self, inputs: Any, batch: Batch) -> None:
        """Later sampled batches are sent in groups, which is faster as the monitors' code stays in the CPU cache."""
        self.batches = batch.number = number = self.batches + 1
        live = self._reporter.live
        batch.sampled = not live or number <= OPENING_BATCHES or number % SAMPLED_EVERY == 0
        if self.hooks["batch"]:
            with self._default_device:
                self.send("batch", inputs, batch)
        if not batch.sampled:
            return
        waits = live and number > SAMPLED_EVERY and number % SAMPLED_EVERY
        for column in batch.columns.values() if waits else ():
            if self._step_may_write or not column.integer or len(column.shape) > 2:  # Media are too large to keep.
                batch = replace(batch, values=copy_to(text_columns(batch)))
                break
        self._samples.append((batch, self._reporter.step))
        if not waits:
            self._send_samples()

    def skip_unsampled_batch(self) -> bool:
        """Counts the next batch of a live run and returns True, if no monitor needs it. It then need not be built."""
        number = self.batches + 1
        if self.hooks["batch"] or number <= OPENING_BATCHES or number % SAMPLED_EVERY == 0:
            return False
        self.batches = number
        return True

    def send_epoch(self) -> None:
        self.hooks["forward"], self._default_device = self._each_epoch, host_as_default()
        self.send("epoch")

    def begin_evaluation(self, evaluation: Evaluation) -> None:
        if not is_isolated():
            self.end_evaluation(self.evaluation)
            self.evaluation, self.hooks["evaluation_batch"] = evaluation, self._each_evaluation
            self.send_rare("evaluation_start", evaluation)

    def end_evaluation(self, evaluation: Evaluation | None, *, completed: bool = True) -> None:
        """Does nothing unless it is the one that has begun last and not ended."""
        if evaluation is not None and evaluation is self.evaluation:
            self.evaluation, evaluation.completed = None, completed
            self.send_rare("evaluation_end", evaluation)

    def send_data_end(self) -> None:
        self.send_last("data_end", self.batches)

    def send_last(self, name: str, *args: Any) -> None:
        """This may follow the last batch, so the queued samples are sent first."""
        self._send_samples()
        self.end_evaluation(self.evaluation, completed=name != "close")
        self.send_rare(name, *args)

    def close(self) -> None:
        self.send_last("close")
        while self._monitors:
            self._monitors.pop().patcher.undo()
        self.hooks, self._each_epoch, self._each_evaluation = dict.fromkeys(_HOOKS, ()), (), ()

    def _add(self, monitor: Monitor) -> None:
        self._monitors.append(monitor)
        for name in _HOOKS:
            if getattr(type(monitor), name) is not getattr(Monitor, name):
                self.hooks[name] += (getattr(monitor, name),)
        self._each_evaluation = self.hooks["evaluation_batch"]

    def _wake(self, monitor: Monitor) -> None:
        for name in ("forward", "loss", "before_update"):
            if (hook := getattr(monitor, name)) not in self.hooks[name]:
                self.hooks[name] += (hook,)

    def _after_first_update(self) -> Any:
        self._reporter.report._accounts.completed_a_step = True
        return DONE

    def _send_samples(self) -> None:
        reporter, samples, self._samples = self._reporter, self._samples, []
        for batch, step in samples:
            with reporter.at(step, "train"):
                self.send_rare("sample", batch)

    def _create(self, kind: type[Monitor], run: Run) -> None:
        with self._reporter.catch_internal(*kind.facts):
            self._add(kind(run, self._reporter))
            return
        run.sync.ranks.withdraw_from(kind.gathers)

    def _turn_off(self, monitor: Monitor, error: Exception) -> None:
        def others(hooks: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(hook for hook in hooks if hook.__self__ is not monitor)

        self.hooks.update({name: others(hooks) for name, hooks in self.hooks.items() if name != "close"})
        self._each_epoch, self._each_evaluation = others(self._each_epoch), others(self._each_evaluation)
        self._reporter.failed(error, *monitor.facts)
        monitor.run.sync.ranks.withdraw_from(monitor.gathers)
