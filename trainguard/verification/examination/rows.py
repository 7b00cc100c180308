"""Turns a record's examples into rows that the saved model can run, each with its target."""

import inspect
import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from trainguard.compat import models
from trainguard.core.facts.batch import IGNORE, is_labels_key
from trainguard.core.facts.setup import ModelFacts
from trainguard.records.sections import Example
from trainguard.verification.examination.prompts import Span, find_answers

Kind = Literal["causal", "seq2seq", "masked", "ctc", "spans", "head"]

_SPAN_KEYS = ("start_positions", "end_positions")
_NOT_INPUTS = ("position_ids", "cache_position", "cu_seq", "logits_to_keep", "mask_time_", "decoder_", *_SPAN_KEYS)
_ANSWER_MASKS = ("completion_mask", "assistant_masks")


@dataclass(eq=False)
class Row:
    inputs: dict[str, Tensor]
    """A batch of this one row. A causal model's include the answer."""
    target: Tensor
    """Without the batch axis. A causal model's has the length of its ids, and is not shifted."""
    answer: Span | None = None
    """For a model that writes: the part of the target that answers the input."""
    is_cut: bool = False
    encoded: Tensor | None = None
    """What the encoder of the model at hand has made of an image or a sound, to be used again."""

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[1] if "input_ids" in self.inputs else 0

    @cached_property
    def wanted(self) -> Tensor:
        return self.target[slice(*self.answer)] if self.answer else self.target

    def is_per_token(self, key: str) -> bool:
        value = self.inputs[key]
        return value.shape[:2] == (1, self.length) and value.ndim <= 3 and not value.is_floating_point()

    def first(self, tokens: int) -> dict[str, Tensor]:
        return {key: x[:, :tokens] if self.is_per_token(key) else x for key, x in self.inputs.items()}


def kind_of(model: Any, facts: ModelFacts) -> Kind | None:
    """None for a model that predicts no labels, such as an encoder without a head."""
    base = models.without_adapters(model)
    accepted = inspect.signature(models.forward_of(base)).parameters
    if "start_positions" in accepted:
        return "spans"
    if "labels" not in accepted:
        return None
    if base.can_generate() and (facts.causal or facts.encoder_decoder):
        return "causal" if facts.causal else "seq2seq"
    if hasattr(base.config, "ctc_loss_reduction") and hasattr(base, "lm_head"):
        return "ctc"
    return "masked" if facts.vocabulary else "head"


def usable_rows(examples: list[Example], model: Any, facts: ModelFacts, kind: Kind) -> list[Row]:
    """In a fixed random order, so that the first ones stand for all. No index in them is out of range."""
    base = models.without_adapters(model)
    accepted = inspect.signature(models.forward_of(base)).parameters
    rows = []
    for example in examples:
        columns = {key: torch.tensor(value) for key, value in example.columns.items()}
        inputs = {
            k: x for k, x in columns.items() if k in accepted and not (is_labels_key(k) or k.startswith(_NOT_INPUTS))
        }
        if inputs and (target := _target(columns, kind)) is not None:
            row = Row(inputs, target, (0, len(target)) if kind in ("seq2seq", "ctc") else None, example.is_cut)
            rows += [row] if is_in_range(row, base, facts, kind) else []
    random.Random(0).shuffle(rows)
    return rows


def with_answers(rows: list[Row], tokenizer: Any, ends: frozenset[int], markup: list[int]) -> list[Row]:
    """For a causal model."""
    marked = [(row.inputs["input_ids"][0].tolist(), (row.target != IGNORE).tolist()) for row in rows]
    return [
        replace(row, answer=span) for row, span in zip(rows, find_answers(marked, tokenizer, ends, markup), strict=True)
    ]


def prompt_of(row: Row, kind: Kind) -> dict[str, Tensor]:
    return row.first(row.answer[0]) if kind == "causal" and row.answer else row.inputs


def have_same_prompt(first: Row, second: Row, kind: Kind) -> bool:
    one, other = prompt_of(first, kind), prompt_of(second, kind)
    return one.keys() == other.keys() and all(one[key].equal(other[key]) for key in one)


def input_noun(row: Row, kind: Kind) -> str:
    if any(key.startswith("pixel_") for key in row.inputs):
        return "image"
    if not row.inputs.keys().isdisjoint(("input_features", "input_values")):
        return "audio"
    return "prompt" if kind in ("causal", "seq2seq") else "input"


def is_in_range(row: Row, base: Any, facts: ModelFacts, kind: Kind) -> bool:
    """A custom loss may have remapped ids or labels, and on a GPU a bad index would end the process's use of it."""
    limits = {
        "input_ids": facts.tokens and facts.tokens.rows,
        "token_type_ids": getattr(base.config, "type_vocab_size", 0),
    }
    indices = [(row.inputs[key], limit) for key, limit in limits.items() if limit and key in row.inputs]
    if kind not in ("head", "spans"):
        outputs = facts.vocabulary or base.config.get_text_config(decoder=True).vocab_size
        indices.append((row.target[row.target != IGNORE], outputs))
    return all(x.numel() and not x.is_floating_point() and 0 <= x.min() <= x.max() < limit for x, limit in indices)


def _target(columns: dict[str, Tensor], kind: Kind) -> Tensor | None:
    if kind == "spans":
        is_whole = all(key in columns and columns[key].numel() == 1 for key in _SPAN_KEYS)
        return torch.cat([columns[key].flatten() for key in _SPAN_KEYS]).long() if is_whole else None
    labels = next((columns[key][0] for key in ("labels", "label", "label_ids") if key in columns), None)
    if kind == "causal":
        return _causal_target(columns, labels)
    if labels is None or kind == "head":
        return labels
    if labels.ndim != 1 or labels.is_floating_point():
        return None
    if kind == "masked":
        return labels.long() if "input_ids" in columns and labels.shape == columns["input_ids"].shape[1:] else None
    return labels[labels != IGNORE].long()


def _causal_target(columns: dict[str, Tensor], labels: Tensor | None) -> Tensor | None:
    """A loop may make its labels from the ids after the batch, or have them shifted already."""
    if "input_ids" not in columns or (ids := columns["input_ids"][0].long()).ndim != 1:
        return None
    if labels is None:
        mask = next((columns[key][0] != 0 for key in _ANSWER_MASKS if key in columns), torch.tensor(True))
        labels = ids.where(mask, IGNORE) if mask.shape in ((), ids.shape) else None
    if labels is None or labels.shape != ids.shape:
        return None
    for target in (labels.long().clone(), labels.long().roll(1)):
        target[0] = IGNORE
        if ((target == ids) | (target == IGNORE)).all():
            return target
    return None
