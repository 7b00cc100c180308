"""Fills in what the rules need beside the counts: the classes' names, how far the run is, and what it keeps."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from trainguard.checks.results.monitors.evaluated import metrics_of
from trainguard.compat import models
from trainguard.compat.transformers_ import loading
from trainguard.compat.transformers_.checkpoint_files import checkpoints_in, step_of
from trainguard.compat.transformers_.saving import checkpoint_folder
from trainguard.core.results.log import Results
from trainguard.records.model import label_names

_MAX_NAMES = 2048


def continued(earlier: Results | None, step: int) -> Results:
    """For training that begins at this step. Measurements of later weights are dropped."""
    if earlier is None or (earlier.step and not step):
        return Results(step=step)
    splits = {name: [each for each in known if each.step <= step] for name, known in earlier.splits.items()}
    kept = {name: known for name, known in splits.items() if known}
    return Results(step=step, first_loss=earlier.first_loss, splits=kept)


def note_model(results: Results, model: nn.Module) -> None:
    results.names = tuple(label_names(model, _MAX_NAMES))
    if loading.knows_loaded(model):
        results.pretrained = any(map(loading.was_loaded, models.unscripted(model)))


def note_trainer(results: Results, trainer: Any) -> None:
    state, args = trainer.state, trainer.args
    results.planned, results.epochs = state.max_steps or None, state.epoch
    results.metric, results.greater_is_better = args.metric_for_best_model, bool(args.greater_is_better)
    saved = state.best_model_checkpoint and step_of(Path(state.best_model_checkpoint))
    results.best_step = saved or getattr(state, "best_global_step", None)


def note_ending(results: Results, trainer: Any) -> None:
    state = trainer.state
    is_loaded = trainer.args.load_best_model_at_end and state.best_model_checkpoint
    results.kept_step = (is_loaded and results.best_step) or state.global_step
    results.stopped_early = state.global_step < state.max_steps
    if results.held_out:
        steps = ((step_of(path) or 0, path.name) for path in checkpoints_in(checkpoint_folder(trainer).parent))
        results.checkpoints = {step: name for step, name in steps if step <= state.global_step}
        _add_logged_metrics(results, state.log_history)


def _add_logged_metrics(results: Results, history: list[dict[str, Any]]) -> None:
    """A subclass may compute its metrics after the evaluation loop, as that for question answering does."""
    for split in results.held_out:
        logged = {entry.get("step"): entry for entry in history if f"{split}_runtime" in entry}
        results.splits[split] = [
            replace(each, metrics=metrics_of(logged[each.step], split)[1])
            if not each.metrics and each.step in logged
            else each
            for each in results.splits[split]
        ]
