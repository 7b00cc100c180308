"""The model is trained in eval mode, or is evaluated with dropout on.

Why: after `model.eval()`, dropout stays off and batch norm statistics stay fixed until `model.train()`, so the later
epochs overfit. In the opposite case, every metric is random and too low.

A custom loop is reported after 8 updates in a row in eval mode, or after 2 batches in a row evaluated in train mode. A
loop that has never been in train mode gets a note, since `from_pretrained` returns a model in eval mode, and some runs
want that. A custom dropout call that ignores the mode is reported at the first batch, and by `check`.

Example:
    model.train()
    for epoch in range(3):
        train_one_epoch()
        model.eval()
        evaluate()

Fix: call `model.train()` at the start of each epoch, and pass `training=self.training` to `F.dropout`.

Quiet for: models without dropout or batch norm; single modules that are kept in one mode; models that add noise by
design.

Reports: https://github.com/shubhamagarwal92/mmd/issues/14
"""

from trainguard.checks.update.facts.loop import DropoutInEvaluation, EvaluatedInTrainMode, TrainedInEvalMode
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note", otherwise="the model has no dropout or batch norm")


def judge_training(fact: TrainedInEvalMode, setup: Setup) -> Findings:
    since = "after earlier ones in train mode" if fact.after_training else "and model.train() was never called"
    yield RULE.finding(
        "warning" if fact.after_training else "note",
        f"The model is trained in eval mode, which turns off dropout and batch norm updates (as in {fact.module}): "
        f"the last {fact.updates} updates were made in eval mode, {since}",
        fix="Call model.train() at the start of each epoch, and after each evaluation",
        location=setup.custom_update,
        evidence={"module": fact.module},
    )


def judge_evaluation(fact: EvaluatedInTrainMode, setup: Setup) -> Findings:
    yield RULE.warning(
        f"The model is evaluated in train mode, so dropout or batch norm (as in {fact.module}) makes the results vary",
        fix="Call model.eval() before the evaluation, and model.train() after it",
        location=fact.location,
        evidence={"module": fact.module},
    )


def judge_dropout(fact: DropoutInEvaluation, setup: Setup) -> Findings:
    if fact.location is not None:
        yield RULE.warning(
            "This dropout stays on after model.eval(), so evaluation and inference give random results",
            fix="Pass training=self.training to the dropout call. For attention, pass "
            "dropout_p=p if self.training else 0",
            location=fact.location,
        )
