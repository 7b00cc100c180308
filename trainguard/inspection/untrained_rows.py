"""Finds the rows of a frozen embedding that were never trained."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from trainguard.compat import models
from trainguard.compat import peft_ as adapters
from trainguard.compat.torch_.tensors import has_values
from trainguard.facts.setup import Setup
from trainguard.facts.update import Freshness
from trainguard.inspection.adapters import named_layer

# The mean of this many rows misses the table's by about 3% of the distance at which a typical row lies.
_SAMPLED_ROWS = 1024
# Shares of that typical distance. The first leaves room for the sample's error; the second is for equal rows.
_AT_THE_MEAN, _EQUAL = 0.1, 0.01
# Added tokens are read in pieces, since a speech or image vocabulary may have a hundred thousand.
_PIECE = 1024


def frozen_fresh_rows(model: nn.Module, setup: Setup) -> tuple[dict[int, Freshness], str | None]:
    """The ids with such a row, and the reason if some may have been missed."""
    layer = named_layer(model, "get_input_embeddings")
    if layer is None or isinstance(table := adapters.stored_layer(layer), nn.Linear):
        return {}, "the model names no token embedding"
    weight = table.weight
    rows = getattr(table, "num_embeddings", None) or models.full_shape(weight)[0]
    if weight.requires_grad or adapters.has_trained_delta(layer):
        return {}, None
    fresh: dict[int, Freshness] = dict.fromkeys(_added_since_saved(models.without_adapters(model)), "resized")
    reason = None
    if (tokenizer := setup.tokenizer) is None:
        reason = "the run has no tokenizer to name its added tokens"
    elif not has_values(weight) or models.is_dtensor(weight) or weight.ndim != 2 or len(weight) != rows:
        reason = "the embedding is sharded or not loaded, so only a resize since the checkpoint is seen"
    elif weight.is_floating_point():
        added = sorted(i for i in tokenizer.added if i < rows)
        fresh = _untrained(weight.detach(), added, tokenizer.size) | fresh
    exempt = {getattr(table, "padding_idx", None), setup.model.pad_id, *setup.model.placeholder_ids}
    exempt |= adapters.trained_token_ids(layer) or set()
    if tokenizer is not None:
        exempt |= {tokenizer.pad_id, *tokenizer.placeholder_ids}
    return {i: cause for i, cause in fresh.items() if i not in exempt}, reason


def _untrained(weight: torch.Tensor, added: list[int], used_rows: int) -> dict[int, Freshness]:
    known = set(added)
    ordinary = [i for i in range(min(used_rows, len(weight))) if i not in known]
    if not added or not ordinary:
        return {}
    sample = weight[ordinary[:: max(len(ordinary) // _SAMPLED_ROWS, 1)]].float()
    mean = sample.mean(dim=0)
    typical = (sample - mean).norm(dim=1).median()
    marks: dict[Freshness, tuple[torch.Tensor, float]] = {
        "mean": (mean, _AT_THE_MEAN),
        "zero": (torch.zeros_like(mean), _EQUAL),
    }
    if used_rows < len(weight):
        marks = {"spare": (weight[-1].float(), _EQUAL), **marks}
    found: dict[int, Freshness] = {}
    for start in range(0, len(added), _PIECE):
        ids = added[start : start + _PIECE]
        rows = weight[ids].float()
        close = torch.stack([(rows - mark).norm(dim=1) < share * typical for mark, share in marks.values()]).tolist()
        for cause, hits in zip(marks, close, strict=True):
            found |= {i: cause for i, hit in zip(ids, hits, strict=True) if hit}
    return found


def _added_since_saved(model: Any) -> range:
    """The ids beyond the vocabulary of the checkpoint that the model came from. Reads local files only."""
    config: Any = getattr(model, "config", None)
    if not (source := getattr(config, "name_or_path", None)):
        return range(0)
    try:
        local = Path(source, "config.json")
        file = local if local.is_file() else try_to_load_from_cache(source, "config.json")
        saved = json.loads(Path(file).read_bytes())  # type: ignore[arg-type]
        if saved.get("model_type") != config.model_type:
            return range(0)
        return range((saved.get("text_config") or saved)["vocab_size"], config.get_text_config().vocab_size)
    except (OSError, ValueError, TypeError, KeyError, AttributeError):  # No such file, or it states no vocabulary.
        return range(0)
