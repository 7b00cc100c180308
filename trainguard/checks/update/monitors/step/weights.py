"""Watches, in the first steps, whether gradients reach the weights and whether the weights then change."""

from contextlib import ExitStack

from torch import nn

from trainguard.checks.monitor import Run
from trainguard.checks.update.facts.weights import GradientReach, IdleParameter, Movements, RoundedMovements
from trainguard.checks.update.readers.gradients import NamedParameters, highest_learning_rate
from trainguard.checks.update.readers.idle_modules import IdleModuleTrace
from trainguard.checks.update.readers.weight_samples import WeightSamples, merged
from trainguard.compat.deepspeed_ import MasterWeights, parameter_groups
from trainguard.compat.models import is_dtensor, is_sharded
from trainguard.compat.optimizers import innermost, is_plain_optimizer, steps_in_backward
from trainguard.compat.shards import full_size
from trainguard.engine.reporter import Reporter
from trainguard.tracing.hooks import Hook

WEIGHT_FACTS = (GradientReach, Movements, RoundedMovements)

# A layer that is dropped half of the time gets no gradient for this many steps once in 65,000 runs.
REACH_STEPS = 16
# The step that follows each of these is traced, to see whether and where the modules without gradients run.
_TRACED_AFTER = (2, 8)
# Counted from the end of warm-up. Adam's first update is its largest, so later ones are sampled.
SAMPLED_UPDATES = (2, 5, 8)
# Below this share of the peak learning rate, an update says little about the rest of the run.
MIN_SHARE_OF_PEAK = 0.5


class WeightWatch:
    """With `masters`, ZeRO removes each gradient as soon as it is computed, and updates copies of the weights."""

    def __init__(
        self, run: Run, reporter: Reporter, parameters: NamedParameters, masters: MasterWeights | None = None
    ) -> None:
        self._run, self._reporter, self._optimizer, self._masters = run, reporter, run.optimizer, masters
        groups = parameter_groups(innermost(run.optimizer))
        held = {id(p) for group in groups if group.get("initial_lr", group.get("lr")) != 0 for p in group["params"]}
        self._parameters = self._idle = [(name, p) for name, p in parameters if id(p) in held]
        self._trace = IdleModuleTrace(run.dry_run.model)
        self._reached: set[int] = set()
        self.hooks, self._gradient_hooks = ExitStack(), ExitStack()
        self._steps = self._updates = 0
        self._all_zero, self._warmed_up, self._sampling = True, False, False
        self._highest_rate = 0.0
        self._sampled = not reporter.wants(Movements, RoundedMovements)
        if masters is None:
            self.samples = WeightSamples(self._parameters)
            self._has_16_bits = any(p.element_size() == 2 for _, p in self._parameters)
        else:
            self.samples = WeightSamples(self._parameters, masters.weight, masters.gradient)
            self._has_16_bits = masters.dtype.itemsize == 2
            self._hook_gradients()
        if not self._has_16_bits:
            reporter.not_applicable("the optimizer updates no 16-bit weights", RoundedMovements)

    @property
    def done(self) -> bool:
        return self._sampled and self._steps >= REACH_STEPS

    def before_forward(self) -> None:
        if self._idle and self._steps in _TRACED_AFTER and self._run.traceable:
            self._trace.install(self.hooks, self._parameters, self._idle)

    def before_update(self, norm: float | None) -> None:
        """For a step that will be applied."""
        self._sampling = False
        if self._steps < REACH_STEPS:
            self._steps += 1
            self._note_reach(norm)
            if self._steps == REACH_STEPS:
                self._report_reach()
        if not self._sampled and self._is_near_peak_rate():
            self._updates += 1
            if self._updates in SAMPLED_UPDATES:
                self._sampling = True
                self.samples.before()
        if not (self._sampled or self._sampling) and self._updates >= SAMPLED_UPDATES[-1]:
            self._report_movements()

    def before_group(self) -> None:
        """ZeRO is about to update a group of its master weights."""
        if self._sampling:
            self.samples.before(same_update=True)

    def after_update(self) -> None:
        if self._sampling:
            self._sampling = False
            self.samples.after()

    def end(self) -> None:
        if self._steps < REACH_STEPS:
            self._reporter.skip(f"the run had fewer than {REACH_STEPS} updates", GradientReach)
        if not self._sampled and self._has_16_bits:
            self._reporter.skip("the run had too few updates near its peak learning rate", RoundedMovements)

    def close(self) -> None:
        self.hooks.close()
        self._gradient_hooks.close()

    def _note_reach(self, norm: float | None) -> None:
        self._all_zero &= norm == 0 and any(map(self._has_gradient, (p for _, p in self._parameters)))
        idle = ((name, p) for name, p in self._idle if not self._has_gradient(p) and p.requires_grad)
        self._idle = [(name, p) for name, p in idle if not steps_in_backward(p)]
        self._gradient_hooks.close()
        if self._masters is not None and self._steps < REACH_STEPS:
            self._hook_gradients()

    def _has_gradient(self, parameter: nn.Parameter) -> bool:
        return parameter.grad is not None or id(parameter) in self._reached

    def _hook_gradients(self) -> None:
        reached = self._reached
        hook = Hook(lambda parameter: reached.add(id(parameter)))
        for _, parameter in self._idle:
            self._gradient_hooks.push(parameter.register_post_accumulate_grad_hook(hook))

    def _is_near_peak_rate(self) -> bool:
        rate, peak = highest_learning_rate(self._optimizer), highest_learning_rate(self._optimizer, "initial_lr")
        if rate is None:
            return True
        self._warmed_up = self._warmed_up or 0 < rate <= self._highest_rate or (peak is not None and 0 < peak <= rate)
        self._highest_rate = max(self._highest_rate, rate)
        return self._warmed_up and rate > 0 and rate >= MIN_SHARE_OF_PEAK * max(self._highest_rate, peak or 0)

    def _report_reach(self) -> None:
        trace, parameters = self._trace, self._parameters
        if trace.bugs:
            self._reporter.failed(trace.bugs[0], GradientReach)
        elif parameters:
            idle = tuple(IdleParameter(name, full_size(p), trace.has_run(name)) for name, p in self._idle)
            elements = sum(full_size(p) for _, p in parameters)
            places = (trace.idle_layers(parameters, self._idle), trace.detached_blocks(parameters, self._idle))
            self._reporter.emit(GradientReach(self._steps, elements, idle, self._all_zero, *places))

    def _report_movements(self) -> None:
        self._sampled = True
        movements = self.samples.movements()
        if self._masters is not None:  # A rank may have only a few parameters, which say little about the model.
            movements = merged(self._run.sync.gather("movements", movements) or ())
            if not (movements or self._all_zero):
                self._reporter.skip("the master weights of the ranks could not be read", Movements)
                return
        wide = tuple(movement for movement in movements if not movement.dtype.endswith("float16"))
        self._reporter.emit(Movements(wide, self._highest_rate))
        if len(wide) == len(movements):
            return
        if is_plain_optimizer(self._optimizer if self._masters is None else self._masters.optimizer):
            self._reporter.emit(RoundedMovements(movements, self._highest_rate))
        else:
            self._reporter.skip("this optimizer may compensate for the rounding of 16-bit weights", RoundedMovements)


def watch_weights(run: Run, reporter: Reporter, parameters: NamedParameters, *, under_zero: bool) -> WeightWatch | None:
    """None if the weights need not or cannot be watched."""
    if not reporter.wants(*WEIGHT_FACTS):
        return None
    if under_zero and MasterWeights.fits(run.optimizer):
        return WeightWatch(run, reporter, parameters, MasterWeights(run.optimizer))
    if under_zero:
        reporter.skip("this kind of ZeRO does not update all its master weights within the step", *WEIGHT_FACTS)
    elif not is_sharded(run.model) or any(map(is_dtensor, run.model.parameters())):
        return WeightWatch(run, reporter, parameters)
    else:
        reporter.skip("the parameters are flattened and sharded", *WEIGHT_FACTS)
    return None
