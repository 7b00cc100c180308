"""Observes what adapters and copies do to a model: the targets that they miss, and the ties that they break."""

from collections.abc import Iterator

from torch import nn

from trainguard.checks.monitor import Monitor
from trainguard.checks.update.facts import SplitTie, UnmatchedTargets
from trainguard.compat import models
from trainguard.compat import peft_ as adapters
from trainguard.compat.shards import is_shard
from trainguard.compat.torch_.tensors import has_values
from trainguard.compat.transformers_ import saving
from trainguard.inspection.setup import has_matrix, module_paths, named_layer


class AdapterMonitor(Monitor):
    facts = (UnmatchedTargets, SplitTie)

    def start(self) -> None:
        model = models.unwrapped(self.run.model)
        for targets in _unmatched_targets(model) if self.wants(UnmatchedTargets) else ():
            self.emit(targets)
        if self.wants(SplitTie) and (tie := self._split_tie(model)):
            self.emit(tie)
        if any(adapters.adapter_configs(model)):
            self.reporter.checked(UnmatchedTargets)
        self.reporter.not_applicable("the model has no adapter", UnmatchedTargets)

    preflight = start

    def _split_tie(self, model: nn.Module) -> SplitTie | None:
        """How the embedding and the head are trained apart, if they are."""
        base = models.without_adapters(model)
        embedding, head = named_layer(model, "get_input_embeddings"), named_layer(model, "get_output_embeddings")
        paths = {layer: adapters.plain_path(path) for layer, path in module_paths(base).items()}
        if embedding is None or head is None or not saving.declares_tie(base, paths.get(head, "")):
            self.reporter.not_applicable("the model ties no head to its embedding", SplitTie)
            return None
        self.reporter.checked(SplitTie)
        names = paths.get(embedding, ""), paths.get(head, "")
        first, second = (adapters.stored_layer(layer).weight for layer in (embedding, head))
        comparable = (
            has_values(first)
            and has_values(second)
            and (not models.is_sharded(model) or (is_shard(first) and is_shard(second)))
        )
        if first is second or (comparable and saving.memory_of(first) == saving.memory_of(second)):
            if adapted := tuple(paths[layer] for layer in (embedding, head) if adapters.has_trained_delta(layer)):
                shared = len(adapted) == 2 and adapters.keeps_tie(model)
                return SplitTie(*names, "shared adapter" if shared else "adapter", adapted)
            return None
        changed = tuple(
            name
            for name, layer, weight in zip(names, (embedding, head), (first, second), strict=True)
            if weight.requires_grad or adapters.has_trained_delta(layer)
        )
        if not changed or models.full_shape(first) != models.full_shape(second):
            return None
        if adapters.is_saved_copy(embedding) or adapters.is_saved_copy(head):
            return SplitTie(*names, "saved copy", changed, adapters.merge_unties() or saving.LOADING_KEEPS_BOTH)
        if not comparable:
            self.skip("weights that are flattened or not loaded do not show whether they are tied", SplitTie)
            return None
        return SplitTie(*names, "copy", changed, saving.LOADING_KEEPS_BOTH)


def _unmatched_targets(model: nn.Module) -> Iterator[UnmatchedTargets]:
    for name, config, owner in adapters.adapter_configs(model):
        targets = getattr(config, "target_modules", None)
        # A string is one pattern, and PEFT refuses it if it matches nothing.
        if not targets or isinstance(targets, str) or config.inference_mode:
            continue
        modules = {f".{adapters.plain_path(path)}": m for path, m in owner.named_modules(remove_duplicate=False)}
        matched = {target for target in targets if any(path.endswith(f".{target}") for path in modules)}
        unmatched = set(targets) - matched
        if unmatched and not adapters.are_default_targets(set(targets), models.without_adapters(owner)):
            leaves = {path.rpartition(".")[2] for path, module in modules.items() if has_matrix(module)}
            yield UnmatchedTargets(name, *(tuple(sorted(names)) for names in (unmatched, matched, leaves - {name})))
