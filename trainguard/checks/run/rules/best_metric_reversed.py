"""`greater_is_better` is the wrong way round for the metric that selects the best checkpoint.

Why: unless a metric's name ends in "loss", Trainer assumes that higher is better. With an error rate, it then keeps
the worst checkpoint, loads it at the end, and may delete the others.

A well-known metric is recognized before training. Its name must end the metric's name, apart from qualifiers such as
`score`, `macro` or `test`: `wer_score` is a word error rate, but `error_recovery_rate` is no error rate. Any other
metric is judged during training, by how it moves with the evaluation loss. It is reported after at least 3 evaluations
if the loss has fallen by more than half, and the metric has never improved and has worsened by more than 25%.

Example:
    TrainingArguments(load_best_model_at_end=True, metric_for_best_model="wer")

Fix:
    TrainingArguments(load_best_model_at_end=True, metric_for_best_model="wer", greater_is_better=False)

Quiet for: negated errors, such as `neg_mse`; names that only contain a metric, such as `wer_reduction`; a metric that
rises together with the loss, as in overfitting. Trainer does not record whether `greater_is_better=True` was set or is
the default, so both are reported.

Reports: https://github.com/huggingface/transformers/pull/31142
"""

import re

from trainguard.checks.run.facts.evaluation import MetricChoice
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

_HAS_METRIC = Need(lambda setup: getattr(setup.args, "metric_for_best_model", None), "metric_for_best_model is not set")
RULE = Rule(__name__, __doc__, "warning", needs=(_HAS_METRIC,))

MIN_EVALUATIONS = 3
MAX_LOSS_RATIO = 0.5
"""The last evaluation loss, as a share of the first."""
MIN_WORSENING = 0.25
"""As a share of the metric's first value."""

_LOWER_IS_BETTER = re.compile(
    r"(^|_)(wer|cer|per|ter|der|eer|loss|nll|perplexity|ppl|mse|rmse|mae|mape|smape|mase|fid|brier|ece"
    r"|(edit|levenshtein|hamming|hausdorff|inception)_distance"
    r"|(word|char|character|phoneme|equal|squared?|absolute|percentage|calibration|classification|top_?\d+"
    r"|test|val|valid|validation|dev)_err(or)?)$|^err(ors?)?$"
)
_HIGHER_IS_BETTER = re.compile(r"(^|_)(accuracy|acc|f1|(sacre)?bleu|rouge_?(\d|l|lsum)?|auc|precision|recall|m?iou)$")
_QUALIFIERS = re.compile(
    r"(_(score|rate|macro|micro|weighted|mean|avg|norm|normalized|ortho|test|val|valid|validation|dev|at|top\d*|\d+))+$"
)
_NEGATED = re.compile(r"(^|_)(neg|negative|minus|inv|inverse)_|^1_")


def judge(choice: MetricChoice, setup: Setup) -> Findings:
    known = _greater_is_better(choice.name)
    if known is None and _worsens_as_loss_falls(choice):
        (first_loss, first), (last_loss, last) = choice.history[0], choice.history[-1]
        reason = (
            f"{'lower' if choice.greater else 'higher'} seems to be better for {choice.name} (it went from {first:.3g} "
            f"to {last:.3g} as the evaluation loss fell from {first_loss:.3g} to {last_loss:.3g})"
        )
    elif known is not None and known != choice.greater:
        reason = f"{'higher' if known else 'lower'} is better for {choice.name}"
    else:
        return
    yield RULE.warning(
        f"The worst checkpoint will be kept as the best: {reason}, but greater_is_better is {choice.greater}",
        fix=f"Set greater_is_better={not choice.greater}",
        location="args.metric_for_best_model",
        evidence={"key": "metric_for_best_model", "metric": choice.name},
    )
    yield DONE


def _greater_is_better(name: str) -> bool | None:
    """None unless it is a well-known metric."""
    name = _QUALIFIERS.sub("", "_".join(re.findall(r"[a-z0-9]+", name.lower())))
    if _NEGATED.search(name):
        return None
    if _LOWER_IS_BETTER.search(name):
        return False
    return True if _HIGHER_IS_BETTER.search(name) else None


def _worsens_as_loss_falls(choice: MetricChoice) -> bool:
    losses = [loss for loss, _ in choice.history]
    if len(losses) < MIN_EVALUATIONS or not 0 < losses[-1] < MAX_LOSS_RATIO * losses[0]:
        return False
    scores = [score if choice.greater else -score for _, score in choice.history]
    return scores == sorted(scores, reverse=True) and scores[0] - scores[-1] > MIN_WORSENING * abs(scores[0])
