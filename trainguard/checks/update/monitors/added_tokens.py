"""Finds the rows of a frozen embedding that were never trained, and then a batch that uses one."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts import Freshness, FrozenTokens
from trainguard.compat import models
from trainguard.compat import peft_ as adapters
from trainguard.compat.shards import is_shard
from trainguard.compat.torch_.tensors import has_values
from trainguard.compat.transformers_.loading import saved_config
from trainguard.core.facts.batch import Batch, is_ids_key
from trainguard.distributed.shard_rows import gather_rows
from trainguard.inspection.setup import module_paths, named_layer

# The mean of this many rows misses the table's by about 3% of the distance at which a typical row lies.
_SAMPLED_ROWS = 1024
# Shares of that typical distance. The first leaves room for the sample's error; the second is for equal rows.
_AT_THE_MEAN, _EQUAL = 0.1, 0.01
# Added tokens are read in pieces, since a speech or image vocabulary may have a hundred thousand.
_PIECE = 1024


class AddedTokenMonitor(Monitor):
    facts = (FrozenTokens,)

    def prepare(self) -> None:
        self._model = models.unwrapped(self.run.model)
        self._fresh: dict[int, Freshness] = {}

    def read_weights(self) -> dict[int, Freshness]:
        layer, tokenizer = named_layer(self._model, "get_input_embeddings"), self.setup.tokenizer
        weight = None if layer is None else getattr(adapters.stored_layer(layer), "weight", None)
        if tokenizer is None or type(weight) is not nn.Parameter or not has_values(weight) or weight.ndim != 2:
            return {}
        return _untrained(weight.detach(), sorted(i for i in tokenizer.added if i < len(weight)), tokenizer.size)

    def start(self) -> None:
        layer = named_layer(self._model, "get_input_embeddings")
        if layer is None or isinstance(table := adapters.stored_layer(layer), nn.Linear):
            self.skip("the model names no token embedding", FrozenTokens)
        elif not (table.weight.requires_grad or adapters.has_trained_delta(layer)):
            self._layer: Any = layer
            self._fresh = self._fresh_rows(table)
            self._ids = np.array(sorted(self._fresh), dtype=np.int64)
            self.reporter.checked(FrozenTokens)
        else:
            self.reporter.not_applicable("the token embedding is trained", FrozenTokens)

    preflight = start

    def sample(self, batch: Batch) -> Any:
        if not self._fresh:
            return DONE
        model = self.setup.model
        for key, column in batch.columns.items():
            looked_up = is_ids_key(key) or (key == "labels" and model.encoder_decoder and model.vocabulary)
            if not looked_up or column.high is None or column.high < self._ids[0]:
                continue
            ids = batch.array(key)
            if (where := np.isin(ids, self._ids)).any():
                tokens = tuple((i, self._fresh[i]) for i in np.unique(ids[where]).tolist())
                table, adapted = module_paths(self._model)[self._layer], any(adapters.adapter_configs(self._model))
                self.emit(FrozenTokens(table, tokens, adapted, batch.rows_at(key, where)))
                return DONE
        return None

    def _fresh_rows(self, table: Any) -> dict[int, Freshness]:
        weight, model, tokenizer = table.weight, self.setup.model, self.setup.tokenizer
        rows = getattr(table, "num_embeddings", None) or models.full_shape(weight)[0]
        fresh: dict[int, Freshness] = dict.fromkeys(_added_since_saved(models.without_adapters(self._model)), "resized")
        if tokenizer is None:
            self.skip("the run has no tokenizer to name its added tokens", FrozenTokens)
        elif is_shard(weight):
            fresh = self._in_shards(weight, sorted(i for i in tokenizer.added if i < rows), tokenizer.size) | fresh
        elif not has_values(weight) or weight.ndim != 2 or len(weight) != rows:
            reason = "the embedding is flattened or not loaded, so only a resize since the checkpoint is seen"
            self.skip(reason, FrozenTokens)
        elif weight.is_floating_point():
            fresh = self.reading | fresh
        exempt = {getattr(table, "padding_idx", None), model.pad_id, *model.placeholder_ids}
        exempt |= adapters.trained_token_ids(self._layer) or set()
        if tokenizer is not None:
            exempt |= {tokenizer.pad_id, *tokenizer.placeholder_ids}
        return {i: cause for i, cause in fresh.items() if i not in exempt}

    def _in_shards(self, weight: nn.Parameter, added: list[int], used_rows: int) -> dict[int, Freshness]:
        """In a table of only the rows that count: a sample of the ordinary ones, the added ones, and the last."""
        rows = models.full_shape(weight)[0]
        ordinary = sorted(set(range(min(used_rows, rows))).difference(added))
        ids = ordinary[:: max(len(ordinary) // _SAMPLED_ROWS, 1)] + added
        if not (added and ordinary and weight.is_floating_point()):
            return {}
        last = [rows - 1] * (used_rows < rows)
        if not self.live or (table := gather_rows(self.run.sync, weight, ids + last)) is None:
            self.skip("the embedding's shards were not read, so only a resize of it is seen", FrozenTokens)
            return {}
        found = _untrained(table, list(range(len(ids) - len(added), len(ids))), len(ids))
        return {ids[place]: cause for place, cause in found.items()}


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
    # Reserved tokens have neighbouring ids, and those that pretraining never saw end up with one vector.
    for start in range(0, len(added) - 1, _PIECE):
        ids = added[start : start + _PIECE + 1]
        equal = (weight[ids].float().diff(dim=0).norm(dim=1) < _EQUAL * typical).tolist()
        found |= {i: "shared" for pair, hit in zip(pairwise(ids), equal, strict=True) if hit for i in pair}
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
    saved = saved_config(source)
    size = (saved.get("text_config") or saved).get("vocab_size")
    if saved.get("model_type") != config.model_type or not isinstance(size, int):
        return range(0)
    return range(size, getattr(config.get_text_config(), "vocab_size", size))
