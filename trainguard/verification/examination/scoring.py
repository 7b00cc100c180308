"""Reads losses and counts from a model's logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainguard.core.facts.batch import IGNORE
from trainguard.core.results.counts import ClassCounts, ClassTask, Counts, TokenCounts, ValueCounts
from trainguard.core.results.log import Measurement
from trainguard.verification.examination.rows import Kind, Row

TOKEN_KINDS = ("causal", "seq2seq", "masked")
MAX_CONFUSION = 64
_MAX_LOSS = 1e4
"""It stands for a loss that is not finite."""


@dataclass
class Scored:
    row: Row
    losses: Tensor | None = None
    """A language model's, at each position of the target, and `correct` how many tokens it got right."""
    correct: int = 0
    logits: Tensor | None = None
    """Those of any other model, which are few."""


def score(row: Row, logits: Tensor, kind: Kind) -> Scored:
    if kind not in TOKEN_KINDS:
        return Scored(row, logits=logits.float().cpu())
    places = (row.target != IGNORE).nonzero().flatten()
    picked, wanted = (
        logits[places.to(logits.device) - int(kind == "causal")].float(),
        row.target[places].to(logits.device),
    )
    losses = torch.zeros(len(row.target))
    losses[places] = functional.cross_entropy(picked, wanted, reduction="none").cpu().nan_to_num(_MAX_LOSS, _MAX_LOSS)
    return Scored(row, losses, int((picked.argmax(1) == wanted).sum()))


def task_of(scored: Sequence[Scored], kind: Kind, problem_type: str | None) -> str | None:
    """None if the labels do not fit the outputs."""
    if kind != "head":
        return "language modeling" if kind in TOKEN_KINDS else kind
    tasks = {_head_task(each.row.target, each.logits, problem_type) for each in scored if each.logits is not None}
    if tasks == {"multi-label", "regression"} and not problem_type:
        return "regression"
    return tasks.pop() if len(tasks) == 1 else None


def _head_task(target: Tensor, logits: Tensor, problem_type: str | None) -> str | None:
    if logits.ndim == 1 and target.numel() == len(logits):
        is_binary = bool(((target == 0) | (target == 1)).all()) and len(logits) > 1
        if problem_type == "multi_label_classification" or (is_binary and problem_type != "regression"):
            return "multi-label"
        return "regression" if problem_type == "regression" or len(logits) == 1 else None
    if target.is_floating_point() or not (((target >= 0) & (target < logits.shape[-1])) | (target == IGNORE)).all():
        return None
    if logits.ndim == 1 and target.numel() == 1:
        return "classification"
    return "tagging" if logits.ndim == 2 and target.shape == logits.shape[:1] else None


def head_loss(logits: Tensor, target: Tensor, task: str, blank: int = 0) -> float:
    """Of one row. The logits may be another row's."""
    if task == "regression":
        loss = (logits - target.flatten()).square().mean()
    elif task == "multi-label":
        loss = functional.binary_cross_entropy_with_logits(logits, target.flatten().float(), reduction="sum")
    elif task == "ctc":
        sizes = torch.tensor(len(logits)), torch.tensor(len(target))
        loss = functional.ctc_loss(logits.log_softmax(1), target, *sizes, blank=blank)
    elif task == "spans":
        loss = functional.cross_entropy(logits.T, target.clamp(0, len(logits) - 1))
    else:
        loss = functional.cross_entropy(torch.atleast_2d(logits), target.flatten().long()).nan_to_num(0.0)
    return float(loss.nan_to_num(_MAX_LOSS, _MAX_LOSS))


def measure(
    scored: Sequence[Scored], task: str, split: str, step: int, known: Counts | None, blank: int
) -> Measurement:
    """`known` are the run's own counts, whose token frequencies are from more rows."""
    counts: Counts | None
    if task == "language modeling":
        sums = [
            (float(each.losses.sum()), int((each.row.target != IGNORE).sum()))
            for each in scored
            if each.losses is not None
        ]
        counts = _token_counts(scored, sum(total for total, _ in sums), known)
        losses = [total / tokens for total, tokens in sums]
        return Measurement(split, step, counts, counts.loss / counts.tokens, tuple(losses))
    pairs = [(each.logits, each.row.target) for each in scored if each.logits is not None]
    losses = [head_loss(logits, target, task, blank) for logits, target in pairs]
    counts = None if task == "ctc" else _head_counts(pairs, task)
    return Measurement(split, step, counts, fmean(losses), tuple(losses))


def _token_counts(scored: Sequence[Scored], loss: float, known: Counts | None) -> TokenCounts:
    tokens = torch.cat([each.row.target for each in scored])
    tokens = tokens[tokens != IGNORE]
    shares = tokens.unique(return_counts=True)[1] / len(tokens)
    frequencies: tuple[float | None, int, int] = float(torch.special.entr(shares).sum()), len(tokens), len(shares)
    if isinstance(known, TokenCounts) and known.sample > len(tokens):
        frequencies = known.entropy, known.sample, known.distinct
    return TokenCounts(len(scored), len(tokens), loss, *frequencies, sum(each.correct for each in scored))


def _head_counts(pairs: list[tuple[Tensor, Tensor]], task: str) -> Counts:
    rows, targets = len(pairs), torch.cat([target.flatten() for _, target in pairs])
    if task == "spans":
        size = max(len(logits) for logits, _ in pairs)
        predicted = torch.cat([logits.argmax(0) for logits, _ in pairs])
        return _class_counts("spans", rows, targets.clamp(0, size - 1), predicted, size)
    logits = torch.cat([torch.atleast_2d(logits) for logits, _ in pairs]).double()
    if task == "regression":
        values = targets.double().view_as(logits)
        return ValueCounts(rows, rows, *_sums(values, values**2, logits, logits**2, values * logits))
    if task == "multi-label":
        marks, found, chances = targets.view_as(logits) > 0.5, logits > 0, logits.sigmoid()
        totals, sums = _sums(marks, found, marks & found), _sums(chances, chances**2, chances * marks)
        return ClassCounts("multi-label", rows, rows, totals[0], totals[1], totals[2], (), *sums)
    logits, targets = logits[targets != IGNORE], targets[targets != IGNORE].long()
    chances, size = logits.softmax(1), logits.shape[1]
    sums = _sums(chances, chances**2, chances * (targets[:, None] == torch.arange(size)))
    return _class_counts(
        "tagging" if task == "tagging" else "classification", rows, targets, logits.argmax(1), size, sums
    )


def _class_counts(
    task: ClassTask, rows: int, targets: Tensor, predicted: Tensor, size: int, sums: Sequence[tuple[float, ...]] = ()
) -> ClassCounts:
    totals = [tuple(x.bincount(minlength=size).tolist()) for x in (targets, predicted, targets[targets == predicted])]
    confusion = []
    if task != "spans" and size <= MAX_CONFUSION:
        confusion = (targets * size + predicted).bincount(minlength=size * size).view(size, size).tolist()
    return ClassCounts(task, rows, len(targets), totals[0], totals[1], totals[2], tuple(map(tuple, confusion)), *sums)


def _sums(*matrices: Tensor) -> list[tuple[Any, ...]]:
    return [tuple(matrix.sum(0).tolist()) for matrix in matrices]
