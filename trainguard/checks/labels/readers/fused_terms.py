"""Infers the targets of a fused loss, which is a single autograd node, from the gradient that it returns.

That gradient is zero at ignored positions. At the others, cross-entropy moves the hidden state towards the head's row
for the target, or raises the target's logit. So each way of deriving targets from the labels or the ids is compared
with the gradient at a few positions. If the head's weight is sharded, only the zero positions can be compared.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

from trainguard.compat.torch_.tensors import is_plain
from trainguard.core.facts.batch import IGNORE
from trainguard.inspection.supervision import moved

_SAMPLED_ROWS, _ROWS_FOR_THE_MEAN = 32, 256
# The cosine between the gradient and its target's row is 0.5 to 1, and that with another row is near zero.
_MIN_COSINE, _MIN_DEVIATIONS, _MIN_POSITIVE_SHARE = 0.3, 4, 0.95
_TINY_GRADIENT_RATIO = 1e-3
_SHIFTS = (1, 0, 2)


@dataclass
class FusedTerm:
    """One input of the node."""

    ids: np.ndarray
    positions: tuple[np.ndarray, np.ndarray]
    """For each row of the input, its position in `ids`."""
    extra_head: bool
    used: np.ndarray | None = None
    sizes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The largest magnitude in each row's gradient."""
    sampled: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    descent: torch.Tensor = field(default_factory=lambda: torch.zeros(0, device="cpu"))
    """The negative gradient of the sampled rows, on the host."""

    def note(self, gradient: torch.Tensor | None) -> None:
        """The largest rows are sampled, as rounding hides the direction where a token is predicted perfectly."""
        if gradient is None or not is_plain(gradient):
            return
        gradient = gradient.detach()
        # Unlike a norm, these need no copy, and do not overflow.
        sizes = np.maximum(*(np.abs(end(-1).flatten().tolist()) for end in (gradient.amax, gradient.amin)))
        self.sizes, self.used = sizes, np.isfinite(sizes) & (sizes > 0) & (self.positions[1] >= 0)
        self.sampled = np.argsort(-np.where(self.used, sizes, 0))[: min(_SAMPLED_ROWS, int(self.used.sum()))]
        self.descent = -gradient[np.unravel_index(self.sampled, gradient.shape[:-1])].cpu().float()


@dataclass(frozen=True)
class Head:
    matrix: torch.Tensor | None
    """None stands for a loss that is given the logits."""
    width: int
    """The last dimension of the loss's input."""
    is_extra: bool = False


def fused_targets(
    terms: Sequence[FusedTerm], labels: Sequence[np.ndarray], heads: Sequence[Head]
) -> tuple[np.ndarray, bool] | None:
    """The targets, and whether they belong to an extra head. None for a loss of another kind, such as distillation.

    The terms come from one pass. `labels` are the batch's labels, in each form in which the loss may use them.
    """
    ids, used = terms[0].ids, np.zeros(terms[0].ids.shape, bool)
    for term in terms:
        used[tuple(axis[term.used] for axis in term.positions)] = True
    if not np.isfinite(sizes := np.concatenate([term.sizes for term in terms])).all():
        return None
    of_labels = [moved(each, shift, IGNORE) for each in labels for shift in _SHIFTS]
    is_extra = any(term.extra_head for term in terms)
    if not used.any():
        return next(((each, is_extra) for each in of_labels if (each == IGNORE).all()), None)
    if not (heads := [head for head in heads if any(term.descent.shape[-1] == head.width for term in terms)]):
        exact = (each for each in of_labels if np.array_equal(each != IGNORE, used))
        # Distillation uses the positions of the labels as they are, which would look like a missing shift.
        return next(((each, is_extra) for each in exact if not np.array_equal(each[used], ids[used])), None)
    candidates = [each for each in of_labels if (each[used] != IGNORE).all()]
    candidates += [moved(ids, shift, IGNORE) for shift in _SHIFTS]
    scores = [(_agreement(terms, each, head), each, head) for each in candidates for head in heads]
    score, targets, head = max(scores, key=lambda entry: entry[0])
    # If other rows have such tiny gradients, a row of zeros may be a well-predicted token whose gradient underflowed.
    if not (sizes[sizes > 0].min() < _TINY_GRADIENT_RATIO * sizes.max() and any(targets is each for each in of_labels)):
        targets = np.where(used, targets, IGNORE)
    return (targets, is_extra or head.is_extra) if score else None


def _agreement(terms: Sequence[FusedTerm], targets: np.ndarray, head: Head) -> float:
    """The mean cosine, or 0 if chance or distillation from a teacher could explain it."""
    cosines = torch.cat([torch.zeros(0, device="cpu"), *_cosines(terms, targets, head)])
    if not len(cosines) or (cosines > 0).float().mean() < _MIN_POSITIVE_SHARE:
        return 0
    mean = float(cosines.mean())
    return mean if mean >= max(_MIN_COSINE, _MIN_DEVIATIONS / (head.width * len(cosines)) ** 0.5) else 0


def _cosines(terms: Sequence[FusedTerm], targets: np.ndarray, head: Head) -> Iterator[torch.Tensor]:
    for term in terms:
        tokens = torch.as_tensor(targets[tuple(axis[term.sampled] for axis in term.positions)], device="cpu")
        known = (tokens >= 0) & (tokens < (head.width if head.matrix is None else len(head.matrix)))
        if term.descent.shape[-1] != head.width or not known.any():
            continue
        descent, tokens = functional.normalize(term.descent[known].double(), eps=1e-300), tokens[known].long()
        if (matrix := head.matrix) is None:
            yield descent.gather(1, tokens[:, None])[:, 0].float()
        else:  # The rows of a trained head have much in common, which cancels in the gradient.
            common = matrix[:: max(len(matrix) // _ROWS_FOR_THE_MEAN, 1)].cpu().float().mean(0)
            rows = matrix[tokens.to(matrix.device)].cpu().float() - common
            yield (descent.float() * functional.normalize(rows)).sum(1)
