"""Observes which weights came from a checkpoint. Each weight in use should be loaded or trained."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.loading import FrozenRandom, InitialAdapter, Loading, NestedAdapters, NeverLoaded
from trainguard.checks.update.readers.gradients import norm_spread, read_together
from trainguard.compat import models
from trainguard.compat import peft_ as adapters
from trainguard.compat.shards import full_size, is_flattened, local_shard
from trainguard.compat.torch_ import graph
from trainguard.compat.torch_.tensors import has_values
from trainguard.compat.transformers_ import loading, saving
from trainguard.core.facts.batch import Batch
from trainguard.inspection.batch import copy_to
from trainguard.isolation.dry_run import Unavailable
from trainguard.probes.model_dry_run import Subject

_NOT_LOADED = "the model was not loaded with from_pretrained"
_NEEDS_WEIGHTS = "only the loaded model shows which weights the checkpoint had"


class LoadedWeightMonitor(Monitor):
    facts = (FrozenRandom, Loading, NeverLoaded)

    def read_weights(self) -> float | None:
        part = loading.built_from_saved_config(models.unwrapped(self.run.model))
        return None if part is None else norm_spread(part)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        model = models.unwrapped(self.run.model)
        if not models.has_weights(model) and not self.live:
            self.reporter.leave_to_run(_NEEDS_WEIGHTS, *self.facts)
        elif not loading.knows_loaded(model):
            self.skip(loading.NOT_RECORDED, *self.facts)
        elif (part := loading.built_from_saved_config(model)) is not None and self.reading == 0:
            self._report_never_loaded(part)
        elif (read := loading.read_loading(model)) is None:
            self.reporter.not_applicable(_NOT_LOADED, *self.facts)
        else:
            self.emit(Loading(read.source, read.loaded, tuple(read.fresh), sum(map(full_size, read.fresh.values()))))
            self._find_frozen(model, {name for name, p in read.fresh.items() if not p.requires_grad}, inputs)
        return DONE

    def _report_never_loaded(self, part: Any) -> None:
        self.reporter.not_applicable(_NOT_LOADED, *self.facts)
        if not (part.name_or_path and loading.changed_settings(part)):  # A changed config means a different model.
            matrices = [p for p in part.parameters() if len(models.full_shape(p)) > 1]
            frozen = 2 * sum(full_size(p) for p in matrices if not p.requires_grad) > sum(map(full_size, matrices))
            self.emit(NeverLoaded(part.name_or_path or part.config.architectures[0], frozen))

    def _find_frozen(self, model: nn.Module, frozen: set[str], inputs: Any) -> None:
        try:
            used = (
                self.run.dry_run.run(partial(_in_the_loss, frozen, copy_to(inputs)), "fake", "real") if frozen else []
            )
        except Unavailable as reason:
            self.skip(f"it is not known whether the loss uses {min(frozen)} ({reason})", FrozenRandom)
        else:
            self.emit(FrozenRandom(tuple(map(adapters.plain_path, used)), bool(saving.saved_adapters(model))))


def _in_the_loss(names: set[str], inputs: Any, subject: Subject) -> list[str]:
    chosen = {id(p.requires_grad_()): name for name, p in subject.model.named_parameters() if name in names}
    for module in subject.model.modules():
        if vars(module).get("gradient_checkpointing"):  # It would hide the parameters of its layers from the graph.
            module.gradient_checkpointing = False  # type: ignore[assignment]
    with torch.enable_grad():
        result = subject.loss(inputs)
    if not isinstance(result, torch.Tensor):
        result = next(iter(result.values() if hasattr(result, "values") else result))
    reached = {id(getattr(node, "variable", None)) for node in graph.nodes(result)}
    return [name for key, name in chosen.items() if key in reached]


class LoadedAdapterMonitor(Monitor):
    facts = (InitialAdapter, NestedAdapters)

    def read_weights(self) -> dict[str, list[Any] | None]:
        """For each active adapter that was read from disk: whether each of its B matrices is nonzero."""
        model, nonzero = models.unwrapped(self.run.model), dict[str, list[Any] | None]()
        configs = {name: config for name, config, _ in adapters.adapter_configs(model)}
        for name in (name for name in adapters.active_adapters(model) if name in configs) if configs else ():
            factors = [p for path, p in model.named_parameters() if f".lora_B.{name}." in path]
            if not factors or not adapters.was_read_from_disk(configs[name]):
                continue
            if is_flattened(model) or not all(map(has_values, factors)):
                nonzero[name] = None
            elif parts := [part.any() for part in map(local_shard, factors) if part.numel()]:
                nonzero[name] = read_together(parts)
        return nonzero

    def start(self) -> None:
        model = models.unwrapped(self.run.model)
        self.emit(NestedAdapters(adapters.wrapper_depth(model)))
        if self.trainer is not None and self.trainer.state.global_step:
            return
        for name, nonzero in self.reading.items():
            if nonzero is None:
                self.skip("the adapter's weights are flattened or not loaded", InitialAdapter)
            elif zero := nonzero.count(False):
                self.emit(InitialAdapter(name, zero, len(nonzero)))

    preflight = start
