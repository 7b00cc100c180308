"""A model in use: its weights, the run that trained it, and the tokenizer with which its inputs are read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trainguard.checks.inference.facts import Change, ModelInUse, PromptFormat, TokenizerInUse
from trainguard.checks.inference.readers import prompt_format, tokenizers, weights
from trainguard.checks.inference.readers.calls import Seen
from trainguard.checks.inference.readers.search import Found, search
from trainguard.compat import models
from trainguard.compat.model_calls import is_pass_observed
from trainguard.compat.model_events import Load
from trainguard.compat.peft_ import has_disabled_adapter, has_merged_adapter
from trainguard.compat.transformers_.checkpoint_files import step_of
from trainguard.compat.transformers_.loading import untrained_heads
from trainguard.core.wording import short_path
from trainguard.inspection.setup import read_model
from trainguard.isolation.dry_run import Unavailable
from trainguard.records import outputs, samples
from trainguard.records import record as records
from trainguard.records.diff.values import changed_values
from trainguard.records.in_place import run_in_place
from trainguard.records.model import describe_model, label_names
from trainguard.records.record import Record
from trainguard.records.runs import RecordedRun, checkpoint_of
from trainguard.records.sections import Example, ModelInfo, TokenInfo
from trainguard.records.weights import adapter_names, named_tensors

_MAX_LABELS = 1 << 15


class Subject:
    """It does not keep the model alive. `loads` are empty unless the whole program is watched."""

    def __init__(self, model: nn.Module, loads: list[Load], given: list[Any]) -> None:
        self.facts, self.is_disabled, self.version = read_model(model), has_disabled_adapter(model), version_of(model)
        self.info = describe_model(models.unwrapped(model), model, self.facts, mixed=False)
        self._sources, self._given, self._loads = [each.path for each in loads if each.path], given, loads
        self.found: Found | None = None
        """The run whose inputs this model's should resemble."""
        self.has_files_of_run = False
        """Whether the program has loaded anything from that run's output folder."""
        self.tokenizer: Any = None
        self.announcement = ""
        self.last_mask: Any = None

    @property
    def is_trained(self) -> bool:
        return self.found is not None and self.found.last is None

    @property
    def tokens(self) -> TokenInfo | None:
        return self.found.record.tokens if self.found else None

    @cached_property
    def examples(self) -> list[Example]:
        """Training rows, if the record has any."""
        if self.found is None:
            return []
        with suppress(records.Unreadable):
            records.load_examples(self.found.record, self.found.path)
        return self.found.record.examples.training if self.found.record.examples else []

    @cached_property
    def prompt_format(self) -> PromptFormat | None:
        if self.tokens is None or self.tokenizer is None:
            return None
        return prompt_format.read_format(self.tokens, self.examples, self.tokenizer, self.facts)

    def forget_run(self) -> None:
        """The model is not the run's, so its inputs need not be as in training."""
        self.found = None
        for name in ("examples", "prompt_format"):
            vars(self).pop(name, None)

    def compare(
        self, model: nn.Module, named: Sequence[RecordedRun], report_dir: Path | None, seen: Seen
    ) -> ModelInUse:
        tensors = {name: held for name, (held, _) in named_tensors(model).items()}
        fresh = tuple(untrained_heads(model))
        folders = _folders([self.info.base, *self._sources])
        of_tokenizers = _folders([getattr(each, "name_or_path", None) for each in self._given])
        state, found, why = search(
            partial(weights.compare, now=self.info, tensors=tensors),
            partial(self._is_base, fresh=fresh),
            folders,
            of_tokenizers,
            named,
            report_dir,
        )
        name, source = self.info.model_class, short_path(self.info.base or "")
        name = type(model).__name__ if name == object.__name__ else name
        fact = ModelInUse(name, seen.location, why_unknown=why, source=source if self.info.base else "", fresh=fresh)
        factors = [
            each.values for key, each in self.info.weights.items() if "lora_B" in key and each.values is not None
        ]
        has_blank_adapter = bool(factors) and not any(each.any() for each in factors)
        is_custom = not isinstance(models.without_adapters(model), PreTrainedModel)
        fact = replace(fact, has_blank_adapter=has_blank_adapter, is_custom=is_custom)
        if load := next((each for each in reversed(self._loads) if each.missing), None):
            loaded_nothing = all(each.matched_nothing for each in self._loads if not each.path) and not load.path
            fact = replace(fact, missing=load.missing, unexpected=load.unexpected, loaded_nothing=loaded_nothing)
        if found is None:
            self.announcement = f"makes only the checks that need no record for this {name}, as {why}"
            return fact
        state = "base" if self.is_disabled and found.model.adapters and state == "trained" else state
        self.found = found
        self.has_files_of_run = any(map(found.run.wrote, (*folders, *of_tokenizers)))
        step = f" (step {step})" if (step := found.record.weights_step) and state == "trained" else ""
        self.announcement = f"compares this {name} with the run '{found.name}'{step}"
        if state == "trained" and not self.has_files_of_run:
            self.announcement += ", which trained the same weights"
        if state == "base":
            self.announcement = f"sees the base model of the run '{found.name}' in use, without the trained weights"
        fact = self._with_weights(replace(fact, state=state), model, found)
        return self._with_outputs(fact, model, found, seen) if state == "trained" else fact

    def tokenizer_facts(self, where: str) -> Iterator[TokenizerInUse]:
        """Chooses the tokenizer. A program may have several, so only the absence of a fitting one is a fault."""
        given, self._given = self._given, []
        if (recorded := self.tokens.tokenizer if self.tokens else None) is None:
            fitting = [each for each in given if not given[1:] or each.name_or_path in (self.info.base, *self._sources)]
            self.tokenizer = fitting[-1] if fitting else None
            return
        assert self.found is not None
        changes = [(each, tokenizers.difference(each, recorded)) for each in reversed(given)]
        self.tokenizer = next((each for each, change in changes if change is None), None)
        if changes:
            other, change = changes[0] if self.tokenizer is None else (self.tokenizer, None)
            yield TokenizerInUse(where, short_path(other.name_or_path), short_path(recorded.source), change)
        else:
            places = [self.info.base, *self._sources, self.found.run.output, recorded.source]
            self.tokenizer = tokenizers.load_fitting([str(each) for each in places if each], recorded)

    def _is_base(self, found: Found, fresh: tuple[str, ...]) -> bool:
        match, saved = found.match, found.model
        if saved.model_class != self.info.model_class or match.other_frozen or match.has_other_adapter:
            return False
        # A resumed run began with other weights, and quantized ones have no values.
        is_untouched = set(_folders(self._sources)) <= set(_folders([saved.base])) and bool(self._sources)
        is_untouched &= all(each.path for each in self._loads)
        if saved.base == self.info.base and is_untouched and not self.info.adapters and not match.trained:
            return not (match.related and found.place)
        related, unrelated = (
            [name for name in names if name.rpartition(".")[0] not in fresh]
            for names in (match.related, match.unrelated)
        )
        is_changed = match.trained or match.unverified or related or (unrelated and saved.base != self.info.base)
        return bool(match.start or match.frozen) and not is_changed

    def _is_for_another_task(self, saved: ModelInfo, model: nn.Module) -> bool:
        """Heads for different tasks may have the same name and shape. A backbone alone has no task."""
        base = models.without_adapters(model)
        has_head = self.facts.stock and isinstance(base, PreTrainedModel) and base.base_model is not base
        had_head = (
            saved.own_code is None and any(name.startswith(f"{base.base_model_prefix}.") for name in saved.weights)
            if has_head
            else False
        )
        return bool(had_head and saved.classes and self.info.classes and saved.model_class != self.info.model_class)

    def _with_weights(self, fact: ModelInUse, model: nn.Module, found: Found) -> ModelInUse:
        match, saved = found.match, found.model
        missed = [*match.unrelated, *match.start, *(match.related if fact.state == "other" else ())]
        losses = None if found.last is None else _eval_losses(found.record, found.last)
        steps = (found.record.weights_step or 0, (found.last or found.record).weights_step or 0)
        named = {step_of(each) for each in map(checkpoint_of, _folders([self.info.base, *self._sources])) if each}
        return replace(
            fact,
            run=found.name,
            fresh=tuple(layer for layer in fact.fresh if f"{layer}.weight" not in match.trained),
            missed=() if fact.state == "unrecorded" else tuple(missed),
            compared=len(match.trained) + len(missed),
            run_has_adapter=bool(saved.adapters),
            adapter="disabled" if self.is_disabled else "attached" if self.info.adapters else "none",
            other_base=match.other_frozen if match.has_other_base else (),
            other_frozen=match.other_frozen,
            is_merged_too=bool(match.merged) and not has_merged_adapter(model),
            is_superseded=found.is_superseded,
            is_from_its_folder=found.place not in (None, "inside") and not self.info.adapters,
            other_class=saved.model_class if self._is_for_another_task(saved, model) else "",
            run_base=short_path(saved.base) if saved.base else "",
            steps=steps if steps[0] < steps[1] else None,
            losses=losses,
            is_named_checkpoint=steps[0] in named,
        )

    def _with_outputs(self, fact: ModelInUse, model: nn.Module, found: Found, seen: Seen) -> ModelInUse:
        saved, match = found.model, found.match
        changes = [Change(*each) for each in changed_values(saved.settings, self.info.settings)]
        names = found.record.tokens and found.record.tokens.label_names, label_names(model, _MAX_LABELS)
        is_renumbered = names[0] and names[0] != names[1] and sorted(names[0]) == sorted(names[1])
        fact = replace(
            fact,
            settings=tuple(changes),
            rescaled=tuple(each for each in changes if each.name in samples.SCALES),
            label_names=Change("id2label", *names) if is_renumbered else None,
            is_quantised=self.info.precision == "quantised" or not match.has_all_values,
        )
        is_same_kind = saved.model_class == self.info.model_class and match.has_same_shapes
        is_safe = self.facts.library and not (models.is_sharded(model) or self.facts.compiled or is_pass_observed())
        is_safe &= not any(each._forward_pre_hooks for each in model.modules())  # As for a batch of mixed adapters
        if fact.is_quantised:  # Such a layer may repack its weights in its first pass for inference.
            has_gradients = torch.is_grad_enabled() and not seen.generates
            is_safe &= not (has_gradients or any(each.training for each in model.modules()))
        if saved.outputs is None or not (is_same_kind and is_safe) or fact.missed or fact.fresh or match.related:
            return fact
        try:
            output = run_in_place(model, {key: torch.from_numpy(each) for key, each in saved.inputs.items()})
        except Unavailable:
            return fact
        matrices = [each.values for each in self.info.weights.values() if each.values is not None and each.shape[1:]]
        is_rounded = torch.is_autocast_enabled(output.device.type) or any(
            samples.is_varied(each) and samples.is_coarse(each) for each in matrices
        )
        precision = "quantised" if fact.is_quantised else "16-bit" if is_rounded else self.info.precision
        tolerance = max(outputs.TOLERANCES[saved.precision], outputs.TOLERANCES[precision])
        return replace(fact, distance=outputs.distance(saved.outputs, output), tolerance=tolerance)


def version_of(model: nn.Module) -> tuple[Any, ...]:
    """It changes when weights are loaded or replaced, and when an adapter is switched."""
    versions = [(id(each), 0 if each.is_inference() else each._version) for each in model.parameters()]
    return hash(tuple(versions)), adapter_names(model), has_disabled_adapter(model)


def _folders(sources: Sequence[Any]) -> list[Path]:
    """A file of weights stands for its folder. A Hub id is left out."""
    paths = [Path(each).resolve() for each in sources if isinstance(each, str) and each]
    return list(dict.fromkeys(path if path.is_dir() else path.parent for path in paths if path.exists()))


def _eval_losses(earlier: Record, last: Record) -> tuple[float, float] | None:
    evaluations = last.history.evaluations if last.history else []
    losses = {each.step: value for each in evaluations for key, value in each.metrics.items() if key.endswith("_loss")}
    final = losses.get(last.weights_step, list(losses.values())[-1] if losses else None)
    return (losses[earlier.weights_step], final) if final is not None and earlier.weights_step in losses else None
