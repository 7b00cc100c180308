"""Observes how the model is adapted: the adapters' targets, the tied weights, and new tokens in a frozen embedding."""

from typing import Any

import numpy as np

from trainguard.compat.models import unwrapped
from trainguard.compat.peft_ import adapter_configs
from trainguard.facts.batch import Batch, is_ids_key
from trainguard.facts.update import Freshness, FrozenTokens, SplitTie, UnmatchedTargets
from trainguard.inspection.adapters import named_layer, split_tie, unmatched_targets
from trainguard.inspection.untrained_rows import frozen_fresh_rows
from trainguard.monitors.base import DONE, Monitor


class AdapterMonitor(Monitor):
    facts = (UnmatchedTargets, SplitTie, FrozenTokens)

    def prepare(self) -> None:
        self._model = unwrapped(self.run.model)
        self._fresh: dict[int, Freshness] = {}
        self._ids = np.empty(0, dtype=np.int64)

    def preflight(self) -> None:
        self.start()

    def start(self) -> None:
        for targets in unmatched_targets(self._model) if self.wants(UnmatchedTargets) else ():
            self.emit(targets)
        if self.wants(SplitTie) and (tie := split_tie(self._model)) is not None:
            if isinstance(tie, str):
                self.skip(tie, SplitTie)
            else:
                self.emit(tie)
        if self.wants(FrozenTokens):
            self._fresh, reason = frozen_fresh_rows(self._model, self.setup)
            self._ids = np.array(sorted(self._fresh), dtype=np.int64)
            if reason is not None:
                self.skip(reason, FrozenTokens)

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
                layer = named_layer(self._model, "get_input_embeddings")
                table = next(path for path, module in self._model.named_modules() if module is layer)
                adapted = any(adapter_configs(self._model))
                self.emit(FrozenTokens(table, tokens, adapted, batch.rows_at(key, where)))
                return DONE
        return None
