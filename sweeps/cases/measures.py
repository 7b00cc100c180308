"""The sweeps' own measures of whether a model learned. They score fresh rows, and do not use trainguard."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

STANDARD_ERRORS = 3
IGNORED = -100


@dataclass(frozen=True)
class Measure:
    """A mean over rows beside that of a baseline. `gain` is positive if the model is the better one."""

    name: str
    trained: float
    baseline: float
    gain: float
    standard_error: float

    @property
    def learned(self) -> bool:
        return self.gain > STANDARD_ERRORS * self.standard_error

    def __str__(self) -> str:
        return f"{self.name} {self.trained:.3f} against {self.baseline:.3f}"


def compare(name: str, trained: Tensor, baseline: Tensor, lower_is_better: bool = False) -> Measure:
    """Compares two scores of each row, pair by pair."""
    trained, baseline = trained.double(), baseline.double()
    gains = baseline - trained if lower_is_better else trained - baseline
    error = gains.std().item() / math.sqrt(len(gains))
    return Measure(name, trained.mean().item(), baseline.mean().item(), gains.mean().item(), error)


@torch.no_grad()
def predict(model: Any, batch: Any) -> Any:
    return model.eval()(**{name: value for name, value in batch.items() if name != "labels"})


def accuracy(logits: Tensor, labels: Tensor) -> Measure:
    return compare("accuracy", logits.argmax(-1) == labels, labels == labels.mode().values)


def balanced_accuracy(logits: Tensor, labels: Tensor) -> Measure:
    counts = labels.bincount()
    weights = len(labels) / (counts[labels] * counts.count_nonzero())
    return compare("balanced accuracy", weights * (logits.argmax(-1) == labels), weights * (labels == counts.argmax()))


def log_loss(logits: Tensor, labels: Tensor) -> Measure:
    shares = labels.bincount() / len(labels)
    return compare("log loss", functional.cross_entropy(logits, labels, reduction="none"), -shares[labels].log(), True)


def squared_error(outputs: Tensor, targets: Tensor) -> Measure:
    outputs, targets = outputs.reshape(len(targets), -1), targets.reshape(len(targets), -1)
    errors = [(guess - targets).square().mean(1) for guess in (outputs, targets.mean(0))]
    return compare("squared error", errors[0], errors[1], True)


def whole_rows(predicted: Tensor, labels: Tensor) -> Measure:
    """The share of rows with every label right, beside always giving the commonest row of labels."""
    wanted = [tuple(row[row != IGNORED].tolist()) for row in labels]
    [(commonest, _)] = Counter(wanted).most_common(1)
    right = ((predicted == labels) | (labels == IGNORED)).all(1)
    return compare("exact match", right, torch.tensor([row == commonest for row in wanted]))


def tags(logits: Tensor, labels: Tensor) -> Measure:
    """The share of right tags in each row, beside tagging no entity."""
    tokens = (labels != IGNORED).sum(1)
    return compare("tag accuracy", (logits.argmax(-1) == labels).sum(1) / tokens, (labels == 0).sum(1) / tokens)


@torch.no_grad()
def token_logits(model: Any, batch: Any) -> tuple[Tensor, Tensor]:
    """A language model's logits, and the label that each one predicts."""
    labels = batch["labels"]
    logits = model.eval()(**batch).logits[:, -labels.shape[1] :]
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    return (logits[:, :-1], labels[:, 1:]) if is_causal else (logits, labels)


def row_losses(model: Any, batch: Any) -> Tensor:
    """The mean loss of each row that has a label."""
    logits, labels = token_logits(model, batch)
    losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return _row_means(losses.view_as(labels), labels)


def loss_beside_base(model: Any, base: Any, batch: Any) -> Measure:
    return compare("loss", row_losses(model, batch), row_losses(base, batch), True)


def loss_beside_frequencies(model: Any, batch: Any) -> Measure:
    """The baseline predicts each token by how common it is."""
    _, labels = token_logits(model, batch)
    counts = labels[labels != IGNORED].bincount().clamp(min=1)
    constant = -(counts / counts.sum()).log()[labels.clamp(min=0)]
    return compare("loss", row_losses(model, batch), _row_means(constant, labels), True)


def exact_answers(model: Any, batch: Any) -> Measure:
    logits, labels = token_logits(model, batch)
    return whole_rows(logits.argmax(-1), labels)


def _row_means(values: Tensor, labels: Tensor) -> Tensor:
    counted = labels != IGNORED
    return ((values * counted).sum(1) / counted.sum(1))[counted.any(1)]
