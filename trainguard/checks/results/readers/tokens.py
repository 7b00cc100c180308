"""A language model's targets, their frequencies, and its loss on a sample of them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trainguard.checks.results.readers.items import Evidence
from trainguard.compat.torch_.host_copy import HostCopy
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.setup import ModelFacts
from trainguard.core.results.counts import Counts, TokenCounts

_MAX_POSITIONS, _MAX_LOGITS = 256, 2**22
# On an accelerator, the sample must need less memory than the loss does for all positions.
_SHARE_ON_DEVICE = 8
_MAX_ID = 2**21


class Frequencies:
    """How often each token was a target."""

    def __init__(self) -> None:
        self._seen = np.zeros(0, np.int64)

    def add(self, tokens: np.ndarray) -> None:
        if not len(tokens) or (highest := int(tokens.max())) >= _MAX_ID:
            return
        if highest >= len(self._seen):
            self._seen = np.concatenate([self._seen, np.zeros(highest + 1 - len(self._seen), np.int64)])
        np.add.at(self._seen, tokens, 1)

    def beside(self, counts: Counts) -> Counts:
        """A language model's counts, with the entropy."""
        seen = self._seen[self._seen > 0]
        if not isinstance(counts, TokenCounts) or not len(seen):
            return counts
        shares = seen / (sample := int(seen.sum()))
        return replace(counts, entropy=abs(float(shares @ np.log(shares))), sample=sample, distinct=len(seen))


def own_targets(batch: Batch, model: ModelFacts, rows: int | None = None) -> np.ndarray | None:
    """The target tokens of a language model's own loss. None if the batch has other labels too, or none."""
    keys = {key for key, column in batch.columns.items() if column.role == "labels"}
    key = "shift_labels" if "shift_labels" in keys else "labels"
    if keys - {"shift_labels"} != {"labels"} or key not in batch.values:
        return None
    column, ids = batch.columns[key], batch.columns.get("input_ids")
    if column.high is None or len(column.shape) != 2:
        return None
    if not model.encoder_decoder and (ids is None or ids.shape != column.shape):
        return None
    labels = batch.array(key)[:rows, int(model.causal and key == "labels") :]
    return np.asarray(labels[labels >= 0])


class LogitSample:
    """The cross-entropy at evenly spread positions, computed on the device and copied to the host."""

    def __init__(self, logits: Tensor, targets: np.ndarray) -> None:
        """`targets` has a token for each position of `logits`, or a negative number."""
        width = logits.shape[-1]
        rows, columns = np.nonzero((targets >= 0) & (targets < width))
        self.tokens = targets[rows, columns]
        room = targets.size if logits.is_cpu else targets.size // _SHARE_ON_DEVICE
        size = min(len(rows), _MAX_POSITIONS, max(min(room, _MAX_LOGITS // width), 1))
        chosen = np.linspace(0, len(rows) - 1, size).astype(int)
        self._places = np.array([rows[chosen], columns[chosen], self.tokens[chosen]], np.int64)
        self._toward: HostCopy | None = None
        scores, wanted = self._at_places(logits)
        scores = scores.float()
        losses = scores.logsumexp(1) - scores.gather(1, wanted[:, None])[:, 0]
        self._results = HostCopy(torch.stack([losses, (scores.argmax(1) == wanted).float()]))

    def note_gradient(self, gradient: Tensor) -> None:
        if self._toward is None:
            rows, wanted = self._at_places(gradient)
            lowest = rows.min(1)
            self._toward = HostCopy(torch.stack([(lowest.indices == wanted).float(), lowest.values.float()]))

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """For each position, the loss and whether the target was the most likely token."""
        losses, right = self._results.get().cpu().numpy()
        return losses, right > 0

    def evidence(self) -> Evidence | None:
        if self._toward is None:
            return None
        toward, lowest = self._toward.get().cpu().numpy()
        if not np.isfinite(lowest).all():
            return None
        return Evidence(np.zeros(len(toward), int), (toward > 0) & (lowest < 0), self.read()[1], lowest == 0)

    def _at_places(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns, wanted = torch.from_numpy(self._places).to(tensor.device, non_blocking=True)
        return tensor.detach()[rows, columns], wanted
