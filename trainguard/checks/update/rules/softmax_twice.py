"""Probabilities are passed to a loss that expects logits.

Why: cross-entropy applies a softmax itself. On values between 0 and 1, the loss then cannot get low and its gradients
are tiny, so training is slow and rare classes are never learned. The same goes for a sigmoid before
`binary_cross_entropy_with_logits`, and for a softmax without a logarithm before `nll_loss`.

The first loss of a custom model or custom loss code is checked.

Example:
    loss = F.cross_entropy(self.head(hidden).softmax(-1), labels)

Fix:
    loss = F.cross_entropy(self.head(hidden), labels)

Quiet for: log-softmax twice, which changes nothing; a softmax that feeds another layer; soft targets.

Reports: https://github.com/illiterate/BertClassifier/issues/2
"""

from trainguard.checks.update.facts.losses import LossInput
from trainguard.core.rule import Findings, Need, Rule, Setup

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    needs=(Need(lambda setup: not setup.library_pass, "the model and the loss have no custom code"),),
)


def judge(given: LossInput, setup: Setup) -> Findings:
    if (activation := given.activation) is None:
        return
    if given.loss == "nll_loss":
        message = f"nll_loss expects log-probabilities, but gets the probabilities from a {activation}"
        fix = "Use log_softmax before nll_loss, or pass the logits to cross_entropy"
    else:
        message = (
            f"The loss normalises its input a second time: {given.loss} expects logits, but gets the probabilities "
            f"from a {activation}"
        )
        fix = f"Pass the logits from before the {activation} to the loss"
    yield RULE.warning(message, fix=fix, location=setup.custom_loss or "model.forward", evidence={"squash": activation})
