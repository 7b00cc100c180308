"""Splits the first batches into documents, and reads which tokens of each are its answer."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from trainguard.checks.monitor import DONE, Monitor
from trainguard.core.facts.answers import Document, Documents
from trainguard.core.facts.batch import Batch
from trainguard.inspection.supervision import could_be_cut, read_inputs, trained_tokens

MAX_DOCUMENTS = 256


class AnswerMonitor(Monitor):
    facts = (Documents,)

    def prepare(self) -> None:
        framework = self.setup.framework
        is_wanted = self.setup.own_chat or (framework and framework.length_limit)
        self._left = MAX_DOCUMENTS if is_wanted and self.setup.tokenizer and self.setup.model.causal else 0

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self._left <= 0:
            return DONE
        if documents := () if could_be_cut(batch) else tuple(_documents(batch)):
            self._left -= len(documents)
            self.emit(Documents(documents, are_the_last=self._left <= 0))
        else:
            self._left = 0
            self.reporter.not_applicable("the batches have no complete rows with labels", "chat-template-foreign")
        return None if self._left > 0 else DONE

    def data_end(self, batches: int) -> None:
        if 0 < self._left < MAX_DOCUMENTS:
            self._left = 0
            self.emit(Documents((), are_the_last=True))


def _documents(batch: Batch) -> Iterator[Document]:
    inputs = read_inputs(batch)
    if (ids := inputs.ids) is None:
        return
    per_token = {key for key, column in batch.columns.items() if column.shape == ids.shape}
    masks = (trained_tokens(batch, key) for key in ("completion_mask", "labels") if key in per_token)
    if (trained := next(masks, None)) is None:
        return
    for row, real in enumerate(inputs.real):
        indices = np.flatnonzero(real)
        positions = batch.array("position_ids")[row, indices] if "position_ids" in per_token else indices - indices[:1]
        rows = batch.rows_at("input_ids", np.arange(len(ids)) == row)
        for start, end in pairwise(sorted({0, *np.flatnonzero(positions == 0), len(indices)})):
            if len(part := indices[start:end]) > 1:
                yield Document(ids[row, part], np.flatnonzero(trained[row, part]), rows)
