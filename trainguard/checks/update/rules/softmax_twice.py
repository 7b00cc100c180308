"""Probabilities go into a loss that expects logits.

Why: a cross-entropy applies its own softmax. On values between 0 and 1 that leaves the loss a high floor and tiny
gradients, so training is slow and rare classes are never learnt. The same holds for a sigmoid before
`binary_cross_entropy_with_logits`, and for a softmax without its logarithm before `nll_loss`.

Example:
    loss = F.cross_entropy(self.head(hidden).softmax(-1), labels)

Fix:
    loss = F.cross_entropy(self.head(hidden), labels)

Quiet for: log-softmax twice, which changes nothing; a softmax that feeds a further layer; soft targets.

Reports: https://github.com/illiterate/BertClassifier/issues/2
"""

from trainguard.checks.update.facts import LossInput
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(given: LossInput, setup: Setup) -> Findings:
    if given.squash is None:
        return
    if given.loss == "nll_loss":
        harm, fix = "which expects log-probabilities", "use log_softmax, or give the logits to cross_entropy"
    else:
        harm = "which expects logits and squashes them a second time"
        fix = f"give the loss the logits from before the {given.squash}"
    yield RULE.warning(
        f"the probabilities of a {given.squash} go into {given.loss}, {harm}",
        fix=fix,
        location=setup.custom_loss or "model.forward",
        evidence={"squash": given.squash},
    )
