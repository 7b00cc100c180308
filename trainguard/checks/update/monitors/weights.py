"""Watches, over the opening steps, whether gradients reach the weights and whether the weights then move."""

import re
from contextlib import ExitStack

from torch import nn

from trainguard.checks.monitor import Run
from trainguard.checks.update.facts import GradientReach, Idle, Movements, RoundedMovements
from trainguard.checks.update.readers.gradients import Named, top_rate
from trainguard.checks.update.readers.weight_samples import WeightSamples, merged
from trainguard.compat import models
from trainguard.compat.deepspeed_ import MasterWeights, parameter_groups
from trainguard.compat.optimizers import innermost, is_plain_optimizer, steps_in_backward
from trainguard.compat.shards import full_size
from trainguard.engine.reporter import Reporter
from trainguard.tracing.hooks import Hook

# A layer that is dropped half of the time is missed for this many steps once in 65,000 runs.
REACH_STEPS = 16
# After these steps, one pass shows whether the modules that have had no gradient run at all.
_HOOKED_AFTER = (2, 8)
# Counted from the end of warm-up. Adam's first update is its largest, so later ones are sampled too.
SAMPLED_UPDATES = (2, 5, 8)
# Below this share of the peak rate, an update says little about the rest of the run.
FULL_RATE = 0.5


class WeightWatch:
    """With `masters`, ZeRO takes each gradient as soon as it is made, and updates copies of the weights."""

    def __init__(self, run: Run, reporter: Reporter, parameters: Named, masters: MasterWeights | None = None) -> None:
        self._run, self._reporter, self._optimizer, self._masters = run, reporter, run.optimizer, masters
        groups = parameter_groups(innermost(run.optimizer))
        held = {id(p) for group in groups if group.get("initial_lr", group.get("lr")) != 0 for p in group["params"]}
        self._parameters = self._idle = [(name, p) for name, p in parameters if id(p) in held]
        self._ran: set[nn.Module] = set()
        self._reached: set[int] = set()
        self.hooks, self._gradient_hooks = ExitStack(), ExitStack()
        self._steps = self._updates = 0
        self._all_zero, self._warm, self._sampling = True, False, False
        self._rate = 0.0
        self._sampled = not reporter.wants(Movements, RoundedMovements)
        if masters is None:
            self.samples = WeightSamples(self._parameters)
            self._has_16_bits = any(p.element_size() == 2 for _, p in self._parameters)
        else:
            self.samples = WeightSamples(self._parameters, masters.weight, masters.gradient)
            self._has_16_bits = masters.dtype.itemsize == 2
            self._hook_gradients()
        if not self._has_16_bits:
            reporter.not_applicable("no weight that the optimizer updates has 16 bits", RoundedMovements)

    @property
    def done(self) -> bool:
        return self._sampled and self._steps >= REACH_STEPS

    def forward(self) -> None:
        if self._idle and self._steps in _HOOKED_AFTER and self._run.traceable:
            owners = {self._owner(name) for name, _ in self._idle} & models.hookable(self._run.dry_run.model)
            for owner in owners:
                self.hooks.push(owner.register_forward_pre_hook(Hook(lambda module, _: self._ran.add(module))))

    def before_update(self, norm: float | None) -> None:
        """For a step that will be applied."""
        self._sampling = False
        if self._steps < REACH_STEPS:
            self._steps += 1
            self._note_reach(norm)
            if self._steps == REACH_STEPS:
                self._report_reach()
        if not self._sampled and self._at_full_rate():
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
            self._reporter.skip("the run had too few updates at its full learning rate", RoundedMovements)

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

    def _owner(self, name: str) -> nn.Module:
        return self._run.dry_run.model.get_submodule(name.rpartition(".")[0])

    def _at_full_rate(self) -> bool:
        rate, peak = top_rate(self._optimizer), top_rate(self._optimizer, "initial_lr")
        if rate is None:
            return True
        self._warm = self._warm or 0 < rate <= self._rate or (peak is not None and 0 < peak <= rate)
        self._rate = max(self._rate, rate)
        return self._warm and rate > 0 and rate >= FULL_RATE * max(self._rate, peak or 0)

    def _report_reach(self) -> None:
        if not self._parameters:
            return
        idle = tuple(Idle(name, full_size(p), self._owner(name) in self._ran) for name, p in self._idle)
        elements = sum(full_size(p) for _, p in self._parameters)
        self._reporter.emit(GradientReach(self._steps, elements, idle, self._all_zero, self._has_idle_block(idle)))

    def _has_idle_block(self, idle: tuple[Idle, ...]) -> bool:
        cut_off = {each.name for each in idle if each.ran}
        blocks = {match[0] for name in cut_off if (match := re.match(r".*?\.\d+\.", name))}
        return any(cut_off.issuperset(n for n, _ in self._parameters if n.startswith(block)) for block in blocks)

    def _report_movements(self) -> None:
        self._sampled = True
        movements = self.samples.movements()
        if self._masters is not None:  # A rank may have only a few parameters, which say little about the model.
            movements = merged(self._run.sync.gather("movements", movements) or ())
            if not (movements or self._all_zero):
                self._reporter.skip("the master weights of the ranks could not be read", Movements)
                return
        wide = tuple(movement for movement in movements if not movement.dtype.endswith("float16"))
        self._reporter.emit(Movements(wide, self._rate))
        if len(wide) == len(movements):
            return
        if is_plain_optimizer(self._optimizer if self._masters is None else self._masters.optimizer):
            self._reporter.emit(RoundedMovements(movements, self._rate))
        else:
            self._reporter.skip("this optimizer may make up for the rounding of 16-bit weights", RoundedMovements)
