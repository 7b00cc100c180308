"""Takes a record's rows from a real training batch."""

import inspect
from dataclasses import dataclass, field
from math import prod

import torch
from torch import nn

from trainguard.compat import models
from trainguard.core.facts.batch import IGNORE, Batch, is_ids_key, is_labels_key
from trainguard.core.facts.setup import ModelFacts

MAX_PARAMETER_TOKENS = 2 * 10**9
"""Parameters times tokens. It limits a forward pass on a single CPU core."""
MIN_TOKENS, MAX_TOKENS = 8, 32
MEDIA_BYTES = 8 << 20
AUDIO_SAMPLES = 32_000
TEXT_TOKENS = 128
TARGET_ROWS = 16

_MEDIA_PREFIXES = ("pixel_", "image_", "video_", "audio_", "input_features", "feature_", "mm_")
_IGNORED_PREFIXES = (
    "position_ids",
    "decoder_",
    "cu_seq",
    "start_positions",
    "end_positions",
    "mask_time_",
    "logits_to_keep",
)


@dataclass
class Rows:
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    """For the model: rows of one length, without padding or targets."""
    texts: list[list[int]] = field(default_factory=list)
    """For the tokenizer: longer sequences."""
    targets: list[list[int]] = field(default_factory=list)
    """What a model that generates is trained to write, for each of several rows."""


def cut_rows(batch: Batch, model: nn.Module, facts: ModelFacts, *, on_host: bool) -> Rows:
    size = sum(prod(models.full_shape(p)) for p in model.parameters() if not nn.parameter.is_lazy(p))
    budget = max(MIN_TOKENS, MAX_PARAMETER_TOKENS // max(size, 1)) if on_host else 2 * MAX_TOKENS
    ids_key = "input_ids" if "input_ids" in batch.values else next(filter(is_ids_key, batch.values), "")
    text = _real_rows(batch, ids_key) if not ids_key.startswith("decoder_") else []
    accepted = inspect.signature(models.forward_of(models.without_adapters(model))).parameters
    others = {
        key: value.detach()
        for key, value in batch.values.items()
        if key in accepted
        and value.ndim
        and not (is_labels_key(key) or key.startswith(_IGNORED_PREFIXES))
        and not (text and (is_ids_key(key) or key.endswith("attention_mask")))
        and not (text and facts.placeholder_ids and key.startswith(_MEDIA_PREFIXES))
    }
    rows = Rows()
    if facts.causal or facts.encoder_decoder:
        rows.targets = _targets(batch, facts)
    if text:
        ids, kept = batch.values[ids_key], [(row, _safe(batch.values[ids_key][row], at, facts)) for row, at in text]
        kept = sorted((pair for pair in kept if len(pair[1])), key=lambda pair: -len(pair[1]))
        has_media = any(value.is_floating_point() for value in others.values())
        kept = kept[: 1 if has_media or budget < 2 * MAX_TOKENS else 2]
        rows.texts = [ids[row, at[:TEXT_TOKENS]].tolist() for row, at in kept]
        if kept:
            width = min(budget, MAX_TOKENS, len(kept[-1][1]), facts.max_positions or MAX_TOKENS)
            rows.inputs = _cropped(ids, others, kept, width)
            if facts.takes_mask:
                rows.inputs["attention_mask"] = torch.ones_like(rows.inputs["input_ids"])
    else:
        sound = AUDIO_SAMPLES if "input_values" in others else None
        rows.inputs = {key: value[:1, :sound] if value.ndim > 1 else value[:1] for key, value in others.items()}
    if facts.encoder_decoder and facts.vocabulary and rows.inputs:
        written = [token for row in rows.targets[:1] for token in row if token < facts.vocabulary]
        count = len(next(iter(rows.inputs.values())))
        rows.inputs["decoder_input_ids"] = torch.tensor([written[:MIN_TOKENS] or [0]] * count)
    fits = sum(value.nbytes for value in rows.inputs.values()) <= MEDIA_BYTES
    rows.inputs = {key: value.to("cpu", copy=True) for key, value in rows.inputs.items()} if fits else {}
    return rows


def made_up_inputs(facts: ModelFacts) -> dict[str, torch.Tensor]:
    """For a language model whose batches hold no ids, as when the trainer generates them from prompts."""
    return {"input_ids": _made_up_ids(facts)[None]} if facts.causal and facts.tokens is not None else {}


def without_data(rows: Rows, facts: ModelFacts) -> Rows:
    """Made-up inputs of the same shapes, and no texts. Of the targets, a record keeps only special tokens."""
    inputs = {}
    for key, value in rows.inputs.items():
        if key.endswith(("mask", "_thw", "_sizes")):
            inputs[key] = value
        elif value.is_floating_point():
            inputs[key] = torch.arange(value.numel()).sin().view(value.shape).to(value.dtype)
        elif key == "input_ids" and len(ids := _made_up_ids(facts)):
            inputs[key] = ids[torch.arange(value.numel()) % len(ids)].view(value.shape)
        else:
            inputs[key] = torch.zeros_like(value)
    return Rows(inputs, [], rows.targets)


def shortest(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One row. Text is reduced to its last few tokens."""
    text = inputs["input_ids"].shape if "input_ids" in inputs else None
    return {key: value[:1, -MIN_TOKENS:] if value.shape[:2] == text else value[:1] for key, value in inputs.items()}


def _made_up_ids(facts: ModelFacts) -> torch.Tensor:
    ids = torch.arange(1, MIN_TOKENS + 1) * (facts.tokens.rows if facts.tokens else 0) // (2 * MIN_TOKENS)
    return ids[_safe(ids, torch.arange(len(ids)), facts)]


def _real_rows(batch: Batch, key: str) -> list[tuple[int, torch.Tensor]]:
    """The first rows, each with its positions that are not padding."""
    column = batch.columns.get(key)
    if column is None or not column.integer or len(column.shape) != 2:
        return []
    mask = batch.values.get(key.replace("input_ids", "attention_mask"))
    real = mask[:TARGET_ROWS].cpu() != 0 if mask is not None and mask.shape == column.shape else None
    if real is None:
        real = torch.ones(column.shape, dtype=torch.bool)[:TARGET_ROWS]
    return [(row, marks.nonzero().flatten()) for row, marks in enumerate(real)]


def _safe(ids: torch.Tensor, positions: torch.Tensor, facts: ModelFacts) -> torch.Tensor:
    """Leaves out media placeholders, and ids that are out of range until a custom loss remaps them."""
    tokens = ids[positions].long()
    fit = (tokens >= 0) & ~torch.isin(tokens, torch.tensor(sorted(facts.placeholder_ids), dtype=torch.long))
    return positions[fit if facts.tokens is None else fit & (tokens < facts.tokens.rows)]


def _cropped(
    ids: torch.Tensor, others: dict[str, torch.Tensor], kept: list[tuple[int, torch.Tensor]], width: int
) -> dict[str, torch.Tensor]:
    """A row keeps its last token, which a classifier may pool."""
    picked = torch.tensor([row for row, _ in kept])
    columns = torch.stack([torch.cat([at[: width - 1], at[-1:]]) for _, at in kept])
    return {
        key: value[picked[:, None], columns] if value.shape[:2] == ids.shape else value[picked]
        for key, value in (others | {"input_ids": ids.long()}).items()
        if len(value) == len(ids)
    }


def _targets(batch: Batch, facts: ModelFacts) -> list[list[int]]:
    key = next((key for key in ("labels", "chosen_input_ids", "input_ids") if key in batch.values), "")
    if facts.encoder_decoder and key == "input_ids":
        return []
    rows, values = _real_rows(batch, key), batch.values.get(key)
    if values is None or not rows:
        return []
    if key == "labels" and facts.causal and getattr(batch.values.get("input_ids"), "shape", None) == values.shape:
        rows = _real_rows(batch, "input_ids") or rows
    return [tokens for row, at in rows if (tokens := [t for t in values[row, at].tolist() if t != IGNORE and t >= 0])]
