"""The best checkpoint is chosen by a metric in the wrong direction.

Why: Trainer takes any metric whose name does not end in "loss" as one that should rise. With an error rate it keeps
the worst checkpoint, loads that at the end, and may delete the others. An error rate is known by its name before
training. Any other metric is known once it has moved with the evaluation loss, and the first checkpoint stays "best".

Example:
    TrainingArguments(load_best_model_at_end=True, metric_for_best_model="wer")

Fix:
    TrainingArguments(load_best_model_at_end=True, metric_for_best_model="wer", greater_is_better=False)

Quiet for: negated errors, such as `neg_mse`; a metric that rises while the loss does, as in overfitting. Trainer keeps
no sign of whether `greater_is_better=True` was given or is its default.

Reports: https://github.com/huggingface/transformers/pull/31142
"""

import re

from trainguard.checks.run.facts.evaluation import MetricChoice
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

_FALLS = {"wer", "cer", "per", "ter", "der", "eer", "error", "errors", "err", "loss", "nll", "perplexity", "ppl"}
_FALLS |= {"mse", "rmse", "mae", "mape", "smape", "mase", "distance", "fid", "brier", "ece"}
_RISES = {"accuracy", "acc", "f1", "bleu", "rouge", "rouge1", "rouge2", "rougel", "auc", "precision", "recall", "iou"}
_TURNS = {"neg", "negative", "minus", "inv", "inverse", "1", "reduction", "free", "score", "detection", "correction"}
FEWEST_EVALUATIONS = 3


def judge(choice: MetricChoice, setup: Setup) -> Findings:
    words = re.findall(r"[a-z0-9]+", choice.name.lower())
    falls, rises = not (_FALLS - {"per"}).isdisjoint(words) or words[-1:] == ["per"], not _RISES.isdisjoint(words)
    by_name = _TURNS.isdisjoint(words) and falls != rises and falls == choice.greater
    if not (by_name or _best_is_the_worst(choice)):
        return
    wanted, kept = ("fall", "highest") if choice.greater else ("rise", "lowest")
    yield RULE.warning(
        f"the best checkpoint is the one with the {kept} {choice.name}, as greater_is_better is {choice.greater}, "
        f"but that metric should {wanted}",
        fix=f"set greater_is_better={not choice.greater}",
        location="args.metric_for_best_model",
        evidence={"key": "metric_for_best_model", "metric": choice.name},
    )


def _best_is_the_worst(choice: MetricChoice) -> bool:
    """The loss has fallen by half, and all the way the metric has gone the other way than is asked of it."""
    losses, scores = [loss for loss, _ in choice.history], [score for _, score in choice.history]
    if len(losses) < FEWEST_EVALUATIONS or not 0 < losses[-1] < losses[0] / 2:
        return False
    scores = scores if choice.greater else [-score for score in scores]
    return scores == sorted(scores, reverse=True) and scores[0] - scores[-1] > 0.25 * abs(scores[0])
