"""The model trains in evaluation mode, or is evaluated with dropout on.

Why: after `model.eval()` dropout stays off and batch norm stands still until `model.train()`, so the later epochs
overfit. The other way round, every metric is random and too low. A loop that has never been in training mode gets a
note, since `from_pretrained` returns a model in evaluation mode, and some runs want that.

Example:
    model.train()
    for epoch in range(3):
        train_one_epoch()
        model.eval()
        evaluate()

Fix: call `model.train()` at the start of each epoch, and pass `training=self.training` to `F.dropout`.

Quiet for: models without dropout or batch norm; single parts that are kept in one mode; models that draw noise by
design.

Reports: https://github.com/shubhamagarwal92/mmd/issues/14
"""

from trainguard.checks.update.facts import DropoutInEvaluation, EvaluatedInTrainMode, TrainedInEvalMode
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note")


def judge_training(fact: TrainedInEvalMode, setup: Setup) -> Findings:
    since = "after earlier ones in train mode" if fact.after_training else "and model.train() was never called"
    yield RULE.finding(
        "warning" if fact.after_training else "note",
        f"the last {fact.updates} updates were made in eval mode, {since}, so dropout and batch norm are off "
        f"({fact.module})",
        fix="call model.train() at the start of each epoch, and after each evaluation",
        location=setup.custom_update,
        evidence={"module": fact.module},
    )


def judge_evaluation(fact: EvaluatedInTrainMode, setup: Setup) -> Findings:
    yield RULE.warning(
        f"the model is evaluated in train mode, so dropout or batch norm ({fact.module}) makes the results random",
        fix="call model.eval() before the evaluation, and model.train() after it",
        location=fact.location,
        evidence={"module": fact.module},
    )


def judge_dropout(fact: DropoutInEvaluation, setup: Setup) -> Findings:
    if fact.location is not None:
        yield RULE.warning(
            "this dropout stays on after model.eval(), so evaluation and inference are random",
            fix="pass training=self.training, or for attention dropout_p=p if self.training else 0",
            location=fact.location,
        )
