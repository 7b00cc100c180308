"""The ways in which a model's outputs may be predictions of a batch's columns, as far as shapes and types tell."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, Literal

from torch import nn

from trainguard.checks.results.readers.outputs import LOSS, Outputs, is_probability
from trainguard.compat import models
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.setup import ModelFacts

Form = Literal["classes", "shares", "flags", "values", "spans", "tokens", "log_probs", "loss"]
"""Class indices; a distribution over classes; zeros and ones; numbers; start and end positions; a language model's
logits; its targets' log-probabilities, as TRL's fused head returns them; and the loss of a model of Transformers."""

MAX_COPIED = 2**20
"""How many elements of an output are copied to the host."""
USUAL_TARGETS = ("labels", "start_positions")
_MAX_READINGS = 8
_NOT_TARGETS = ("mask", "masks", "input_ids", "token_type_ids", "position_ids")
_SPAN_OUTPUTS, _SPAN_COLUMNS = ("start_logits", "end_logits"), ("start_positions", "end_positions")


@dataclass(frozen=True)
class Reading:
    form: Form
    outputs: tuple[str, ...]
    columns: tuple[str, ...]
    per_token: bool = False
    shift: int = 0
    """A language model's output at position `i` predicts the column at `i + shift`."""
    probabilities: bool = False
    """Whether flags have been through a sigmoid already."""

    @property
    def is_language(self) -> bool:
        return self.form in ("tokens", "log_probs", "loss")

    def fits(self, outputs: Outputs, batch: Batch) -> bool:
        if not (all(map(outputs.__contains__, self.outputs)) and all(map(batch.columns.__contains__, self.columns))):
            return False
        shape, column = outputs[self.outputs[0]].shape, batch.columns[self.columns[0]]
        size, rows = prod(column.shape), column.shape[0] if column.shape else 0
        if not size or len(column.shape) > 2:
            return False
        if self.is_language:
            if not column.integer or len(column.shape) != 2:
                return False
            lengths = ((rows, column.shape[1]), (rows, column.shape[1] - self.shift))
            return not shape if self.form == "loss" else (shape[:-1] if self.form == "tokens" else shape) in lengths
        if not shape or shape[0] not in (rows, size) or not 0 < prod(shape) <= rows * MAX_COPIED:
            return False
        if self.form in ("classes", "spans"):
            return column.integer and len(shape) > 1 and shape[-1] > 1 and prod(shape[:-1]) == size
        return shape == column.shape and size > rows if self.form == "shares" else prod(shape) == size


class Readings:
    def __init__(self, model: nn.Module, facts: ModelFacts) -> None:
        self._model, self._facts = model, facts

    @cached_property
    def widths(self) -> set[int]:
        """The number of outputs of each linear layer."""
        return {vars(module)["out_features"] for module in self._model.modules() if "out_features" in vars(module)}

    @cached_property
    def _vocabularies(self) -> set[int | None]:
        tables = (module.num_embeddings for module in self._model.modules() if isinstance(module, nn.Embedding))
        return {self._facts.vocabulary or max(tables, default=None)}

    def declared_form(self) -> Form | None:
        """Transformers sets `problem_type` when it computes the first loss."""
        config = vars(models.without_adapters(self._model)).get("config")
        forms: dict[Any, Form] = {"regression": "values", "multi_label_classification": "flags"}
        return forms.get(getattr(config, "problem_type", None))

    def possible(self, outputs: Outputs, arguments: Mapping[str, Any], batch: Batch) -> list[Reading]:
        """The most usual first."""
        found = [each for each in self._all(outputs, arguments, batch) if each.fits(outputs, batch)]
        return found[:_MAX_READINGS]

    def _all(self, outputs: Outputs, arguments: Mapping[str, Any], batch: Batch) -> Iterator[Reading]:
        facts, columns = self._facts, batch.columns
        keys = [key for key in columns if not key.endswith(_NOT_TARGETS)]
        keys.sort(key=lambda key: (key != "labels", columns[key].role != "labels"))
        texts = [key for key in columns if columns[key].role == "ids"]
        if facts.vocabulary and facts.stock and not facts.own_loss and arguments.get("num_items_in_batch") is None:
            yield Reading("loss", (LOSS,), ("labels" if "labels" in columns else "input_ids",), shift=int(facts.causal))
        if facts.causal:
            yield Reading("log_probs", ("log_probs",), ("labels",), shift=1)
        yield Reading("spans", _SPAN_OUTPUTS, _SPAN_COLUMNS)
        for name in sorted(outputs, key=lambda name: name != "logits"):
            shape = outputs[name].shape
            if len(shape) == 3 and shape[-1] in self._vocabularies:
                shifts = (1, 0) if facts.causal else (0, 1)
                yield from (Reading("tokens", (name,), (key,), shift=shift) for key, shift in product(keys, shifts))
                yield from (Reading("tokens", (name,), (key,), shift=1) for key in texts)
                continue
            for key in keys if shape else ():
                target = columns[key].shape
                is_wide = len(target) == 2 and target[1] > 1
                yield Reading("classes", (name,), (key,), is_wide)
                yield Reading("shares", (name,), (key,))
                per_token = is_wide and any(columns[text].shape == target for text in texts)
                per_token = per_token and target[1] not in self.widths
                yield Reading("values", (name,), (key,), per_token)
                yield Reading("flags", (name,), (key,), per_token, probabilities=is_probability(outputs[name]))
