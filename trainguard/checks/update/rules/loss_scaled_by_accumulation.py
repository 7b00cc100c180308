"""A custom loss ignores `num_items_in_batch`, so gradient accumulation makes its gradients too large.

Why: Trainer does not divide the loss by `gradient_accumulation_steps` if the model takes `**kwargs` or there is a
`compute_loss_func`. It expects the loss to be divided by `num_items_in_batch` instead. The means of the batches are
then summed over the step. That multiplies the logged loss and the gradients, and changes when they are clipped.

Custom loss code and custom models are checked at the first batch. Any use of `num_items_in_batch` or of the number of
accumulation steps satisfies the rule. An overridden `training_step` is skipped unless it calls Trainer's.

Example:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss

Fix: divide a summed loss by `num_items_in_batch`, or set `trainer.loss_is_scaled_for_ga = False` (before
transformers 5.19, `trainer.model_accepts_loss_kwargs = False`).

Quiet for: no accumulation, a trainer that declares its scaling, a loss that divides by the number of accumulation
steps, and a plain sum.

Reports: https://github.com/MakazhanAlpamys/Soup/issues/720, https://github.com/huggingface/transformers/issues/37766
"""

from trainguard.checks.update.facts.losses import AccumulatedLoss
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="no custom loss has to be scaled for gradient accumulation")


def judge(loss: AccumulatedLoss, setup: Setup) -> Findings:
    if loss.averages and not loss.compensates:
        other = f", or set {loss.declaration}" if loss.declaration else ""
        yield RULE.warning(
            f"The loss and its gradients are {loss.accumulation} times too large with gradient accumulation: Trainer "
            "expects the custom loss to be divided by num_items_in_batch, but it is a mean over one batch",
            fix=f"Sum the loss and divide it by num_items_in_batch{other}",
            location=loss.location,
            evidence={"accumulation": loss.accumulation},
        )
