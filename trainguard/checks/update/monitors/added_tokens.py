"""Finds the rows of a frozen embedding that were never trained, and then a batch that uses one."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.adapters import FrozenTokens, UntrainedSign
from trainguard.compat import models
from trainguard.compat import peft_ as adapters
from trainguard.compat.shards import is_shard
from trainguard.compat.torch_.tensors import has_values
from trainguard.compat.transformers_.loading import saved_config
from trainguard.core.facts.batch import Batch, is_ids_key
from trainguard.distributed.shard_rows import gather_rows
from trainguard.inspection.setup import module_paths, named_layer

# The mean of this many rows differs from the embedding's by about 3% of a typical row's distance from the mean.
_SAMPLED_ROWS = 1024
# Shares of that typical distance. The first allows for the sampling error. The second is for equal rows.
_MAX_DISTANCE_TO_MEAN, _MAX_DISTANCE_IF_EQUAL = 0.1, 0.01
# Added tokens are read in pieces, since a speech or image vocabulary may have a hundred thousand.
_ROWS_PER_READ = 1024


class AddedTokenMonitor(Monitor):
    facts = (FrozenTokens,)

    def prepare(self) -> None:
        self._model = models.unwrapped(self.run.model)
        self._untrained_ids: dict[int, UntrainedSign] = {}

    def read_weights(self) -> dict[int, UntrainedSign]:
        layer, tokenizer = named_layer(self._model, "get_input_embeddings"), self.setup.tokenizer
        weight = None if layer is None else getattr(adapters.stored_layer(layer), "weight", None)
        if tokenizer is None or type(weight) is not nn.Parameter or not has_values(weight) or weight.ndim != 2:
            return {}
        return _untrained(weight.detach(), sorted(i for i in tokenizer.added if i < len(weight)), tokenizer.size)

    def start(self) -> None:
        layer = named_layer(self._model, "get_input_embeddings")
        if layer is None or isinstance(embedding := adapters.stored_layer(layer), nn.Linear):
            self.skip("the model's token embedding could not be found", FrozenTokens)
        elif not (embedding.weight.requires_grad or adapters.has_trained_delta(layer)):
            self._layer: Any = layer
            self._untrained_ids = self._untrained_rows(embedding)
            self._ids = np.array(sorted(self._untrained_ids), dtype=np.int64)
            self.emit(FrozenTokens())
        else:
            self.reporter.not_applicable("the token embedding is trained", FrozenTokens)

    preflight = start

    def sample(self, batch: Batch) -> Any:
        if not self._untrained_ids:
            return DONE
        model = self.setup.model
        for key, column in batch.columns.items():
            looked_up = is_ids_key(key) or (key == "labels" and model.encoder_decoder and model.vocabulary)
            if not looked_up or column.high is None or column.high < self._ids[0]:
                continue
            ids = batch.array(key)
            if (where := np.isin(ids, self._ids)).any():
                tokens = tuple((i, self._untrained_ids[i]) for i in np.unique(ids[where]).tolist())
                path, adapted = module_paths(self._model)[self._layer], any(adapters.adapter_configs(self._model))
                self.emit(FrozenTokens(path, tokens, adapted, batch.rows_at(key, where)))
                return DONE
        return None

    def _untrained_rows(self, embedding: Any) -> dict[int, UntrainedSign]:
        weight, model, tokenizer = embedding.weight, self.setup.model, self.setup.tokenizer
        rows = getattr(embedding, "num_embeddings", None) or models.full_shape(weight)[0]
        resized = _added_since_saved(models.without_adapters(self._model))
        fresh: dict[int, UntrainedSign] = dict.fromkeys(resized, "resized")
        if tokenizer is None:
            self.skip("the run has no tokenizer, so its added tokens are unknown", FrozenTokens)
        elif is_shard(weight):
            fresh = self._in_shards(weight, sorted(i for i in tokenizer.added if i < rows), tokenizer.size) | fresh
        elif not self.live and not has_values(weight):
            self.reporter.leave_to_run("only the weights show which tokens are still untrained", FrozenTokens)
        elif not has_values(weight) or weight.ndim != 2 or len(weight) != rows:
            reason = "the embedding is flattened or not loaded, so only a resize since the checkpoint is detected"
            self.skip(reason, FrozenTokens)
        elif weight.is_floating_point():
            fresh = self.reading | fresh
        exempt = {getattr(embedding, "padding_idx", None), model.pad_id, *model.placeholder_ids}
        exempt |= adapters.trained_token_ids(self._layer) or set()
        if tokenizer is not None:
            exempt |= {tokenizer.pad_id, *tokenizer.placeholder_ids}
        return {i: sign for i, sign in fresh.items() if i not in exempt}

    def _in_shards(self, weight: nn.Parameter, added: list[int], used_rows: int) -> dict[int, UntrainedSign]:
        """Gathers only the rows that matter: a sample of the ordinary ones, the added ones, and the last."""
        rows = models.full_shape(weight)[0]
        ordinary = sorted(set(range(min(used_rows, rows))).difference(added))
        ids = ordinary[:: max(len(ordinary) // _SAMPLED_ROWS, 1)] + added
        if not (added and ordinary and weight.is_floating_point()):
            return {}
        last = [rows - 1] * (used_rows < rows)
        if not self.live or (gathered := gather_rows(self.run.sync, weight, ids + last)) is None:
            self.skip("the embedding's shards were not read, so only a resize is detected", FrozenTokens)
            return {}
        found = _untrained(gathered, list(range(len(ids) - len(added), len(ids))), len(ids))
        return {ids[place]: sign for place, sign in found.items()}


def _untrained(weight: torch.Tensor, added: list[int], used_rows: int) -> dict[int, UntrainedSign]:
    known = set(added)
    ordinary = [i for i in range(min(used_rows, len(weight))) if i not in known]
    if not added or not ordinary:
        return {}
    sample = weight[ordinary[:: max(len(ordinary) // _SAMPLED_ROWS, 1)]].float()
    mean = sample.mean(dim=0)
    typical = (sample - mean).norm(dim=1).median()
    references: dict[UntrainedSign, tuple[torch.Tensor, float]] = {
        "mean": (mean, _MAX_DISTANCE_TO_MEAN),
        "zero": (torch.zeros_like(mean), _MAX_DISTANCE_IF_EQUAL),
    }
    if used_rows < len(weight):
        references = {"spare": (weight[-1].float(), _MAX_DISTANCE_IF_EQUAL), **references}
    found: dict[int, UntrainedSign] = {}
    # Reserved tokens have neighbouring ids, and those that pretraining never saw end up with one vector.
    for start in range(0, len(added) - 1, _ROWS_PER_READ):
        ids = added[start : start + _ROWS_PER_READ + 1]
        equal = (weight[ids].float().diff(dim=0).norm(dim=1) < _MAX_DISTANCE_IF_EQUAL * typical).tolist()
        found |= {i: "shared" for pair, hit in zip(pairwise(ids), equal, strict=True) if hit for i in pair}
    for start in range(0, len(added), _ROWS_PER_READ):
        ids = added[start : start + _ROWS_PER_READ]
        rows = weight[ids].float()
        close = [(rows - reference).norm(dim=1) < share * typical for reference, share in references.values()]
        for sign, hits in zip(references, torch.stack(close).tolist(), strict=True):
            found |= {i: sign for i, hit in zip(ids, hits, strict=True) if hit}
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
