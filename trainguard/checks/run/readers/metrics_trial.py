"""Calls `compute_metrics` on a few evaluation batches, in a dry run.

The labels replace generated tokens, and noise replaces outputs that have no values. That, or the small sample, may
itself cause an exception. So an exception counts only if a retry shows its cause, or if it cannot depend on values.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_concat, nested_numpify

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.checks.run.facts.evaluation import MetricsFailure
from trainguard.compat.torch_.loader import new_fetcher
from trainguard.compat.torch_.tensors import has_values
from trainguard.compat.transformers_ import evaluating
from trainguard.core.facts.batch import IGNORE
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import Unavailable, UserCodeError, internal_code, user_code
from trainguard.probes.model_dry_run import Subject

MAX_BATCHES = {"real": 8, "fake": 2}
MAX_ELEMENTS = 1 << 25
_CODE_ERRORS = ("NameError", "UnboundLocalError", "AttributeError", "TypeError", "ImportError", "ModuleNotFoundError")


@dataclass
class MetricsTrial:
    targets: tuple[int, ...] = ()
    """Under generation, the lengths of the labels."""
    kept_bytes: tuple[int, ...] = ()
    """For each batch that was tried: the bytes of the whole evaluation's outputs, if all batches were like it."""
    names: tuple[str, ...] | None = None
    failure: MetricsFailure | None = None
    untried: str | None = None
    location: str | None = None


def try_metrics(dataset: Any, subject: Subject) -> MetricsTrial:
    trainer: Any = subject.trainer
    trial, size = MetricsTrial(location=defined_at(trainer.compute_metrics)), trainer.args.eval_batch_size
    with user_code():
        dataset, collate = evaluating.loader_parts(trainer, dataset)
        total = len(dataset)
    batches, gathered, rows = ceil(total / size), None, 0
    fetcher = GuardedFetcher(new_fetcher(dataset, collate), _inputs)
    subject.model.eval()
    evaluating.simulate_collectives(trainer, internal_code(_with_values))
    for number in sorted(
        set(np.linspace(0, batches - 1, min(batches, MAX_BATCHES[subject.weights])).astype(int).tolist())
    ):
        chosen = list(range(number * size, min(number * size + size, total)))
        with user_code():
            inputs = fetcher.fetch(chosen)
        if (parts := _outputs(subject, inputs, trial, total / len(chosen))) is None:
            return trial
        with user_code():
            gathered = parts if gathered is None else nested_concat(gathered, parts, padding_index=IGNORE)
        rows += len(chosen)
        if sum(part.numel() for part in tree_leaves(gathered)) > MAX_ELEMENTS:
            break
    if gathered is not None:
        _call(trainer, nested_numpify(gathered), trial, is_whole=rows == total)
    return trial


def _inputs(collated: CollatedBatch) -> Any:
    if collated.error is not None:
        raise collated.error
    return collated.inputs


def _outputs(subject: Subject, inputs: Any, trial: MetricsTrial, repeats: float) -> dict[str, Any] | None:
    """The arguments of `EvalPrediction` for one batch. None if `compute_metrics` is not to be tried."""
    trainer: Any = subject.trainer
    if evaluating.generates(trainer):
        if not isinstance(labels := inputs.get("labels"), torch.Tensor) or labels.ndim != 2:
            return None
        trial.targets += tuple((labels != IGNORE).sum(1).tolist())
        with user_code():
            logits, labels = evaluating.as_generated(trainer, labels)
    else:
        with user_code():
            _, logits, labels = trainer.prediction_step(subject.model, inputs, False)
    if logits is None or labels is None:
        return None
    outputs = [part for part in tree_leaves(logits) if isinstance(part, torch.Tensor)]
    if trainer.preprocess_logits_for_metrics is None:
        trial.kept_bytes += (int(repeats * sum(part.nbytes for part in outputs)),)
    if sum(part.numel() for part in outputs) > 4 * MAX_ELEMENTS:
        trial.untried = "the outputs of one batch are too large to try compute_metrics on"
        return None
    logits = tree_map(_with_values, logits)
    if trainer.preprocess_logits_for_metrics is not None:
        with user_code():
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        trial.kept_bytes += (int(repeats * sum(getattr(part, "nbytes", 0) for part in tree_leaves(logits))),)
    parts = {"predictions": logits, "label_ids": labels}
    if "inputs" in trainer.args.include_for_metrics:
        parts["inputs"] = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
    if "loss" in trainer.args.include_for_metrics:
        parts["losses"] = torch.ones(len(tree_leaves(labels)[0]))
    if not all(isinstance(part, torch.Tensor) and has_values(part) for part in tree_leaves(parts)):
        raise Unavailable("the outputs contain objects other than tensors")
    return parts


def _with_values(part: Any) -> Any:
    if not isinstance(part, torch.Tensor) or has_values(part):
        return part
    noise = np.random.default_rng(0).standard_normal(tuple(part.shape), np.float32)
    return torch.from_numpy(noise if part.is_floating_point() else np.zeros(noise.shape, np.int64))


def _call(trainer: Any, given: dict[str, Any], trial: MetricsTrial, *, is_whole: bool) -> None:
    def attempt(parts: dict[str, Any]) -> Any:
        try:
            with user_code():
                return trainer.compute_metrics(EvalPrediction(**tree_map(np.copy, parts)))
        except UserCodeError as error:
            return error

    if not isinstance(error := attempt(given), UserCodeError):
        if isinstance(error, dict):
            trial.names = tuple(map(str, error))
        elif not hasattr(error, "keys"):
            trial.failure = MetricsFailure(
                f"it returns a {type(error).__name__} instead of a dict", None, trial.location
            )
        return
    repairs = {"ignore index": tree_map(lambda part: np.where(part == IGNORE, 0, part).astype(part.dtype), given)}
    if isinstance(predictions := given["predictions"], tuple):
        repairs["tuple"] = given | {"predictions": predictions[0]}
    cause = next((name for name, repaired in repairs.items() if not isinstance(attempt(repaired), UserCodeError)), None)
    if cause or str(error).startswith(_CODE_ERRORS) or (is_whole and not str(error).startswith("ZeroDivisionError")):
        trial.failure = MetricsFailure(f"it raises {error}", cause, error.location)
    else:
        trial.untried = f"compute_metrics raises {error} on a few rows, but may work on the full dataset"
