"""The metrics that Transformers' example scripts report, to compare with the one that the config asks for."""

from typing import Any, NoReturn

from trainguard.checks.run.facts.evaluation import ScriptMetrics
from trainguard.preflight.dialects import ConfigJob

ACCURACY = ("accuracy",)
ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum", "gen_len")
BLEU = ("bleu", "gen_len")
BY_GLUE_TASK = {
    "cola": ("matthews_correlation",),
    "stsb": ("pearson", "spearmanr", "combined_score"),
    **dict.fromkeys(("mrpc", "qqp"), ("accuracy", "f1", "combined_score")),
}
BINARY = ("f1", "precision", "recall")
"""Without an `average`, which `run_classification.py` passes only for multi-label data, these take two classes."""
SELF_NAMED = (*BINARY, "accuracy", "mse", "mae", "matthews_correlation", "pearsonr", "spearmanr", "roc_auc")
"""Metrics of the `evaluate` package that report one value, under the metric's name."""


def declare(job: ConfigJob, args: Any, script: str, computed: tuple[str, ...] | None) -> Any:
    """Emits the metrics that `script` computes. Returns the `compute_metrics` of a trainer that is only checked."""
    if not job.scratch:
        return None
    generates = getattr(args, "predict_with_generate", True)
    if job.reporter and args.metric_for_best_model and args.eval_strategy != "no":
        switch = "prediction_loss_only: false" if args.prediction_loss_only else None
        switch = switch if generates else "predict_with_generate: true"
        where = job.config.where("metric_for_best_model")
        job.reporter.emit(ScriptMetrics(args.metric_for_best_model, where, script, computed, switch))
    # With a function, the metric is not judged a second time. But under `batch_eval_metrics` Trainer rejects one
    # that has the scripts' signature, so there it is given only where the script gives it.
    return _computed_by_the_script if args.do_eval and (generates or not args.batch_eval_metrics) else None


def _computed_by_the_script(predictions: Any) -> NoReturn:
    raise NotImplementedError("a check computes no metrics")
