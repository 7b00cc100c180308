"""A custom loss ignores `num_items_in_batch`, so its gradients are too large by the accumulation count.

Why: Trainer does not divide the loss by `gradient_accumulation_steps` when the model takes `**kwargs` or there is a
`compute_loss_func`. It expects the loss to be divided by `num_items_in_batch` instead. A mean over one batch is then
summed over the step, which multiplies the logged loss and the gradients, and moves the point at which they are clipped.

Example:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss

Fix: divide a summed loss by `num_items_in_batch`, or set `trainer.loss_is_scaled_for_ga = False` (before
transformers 5.19, `trainer.model_accepts_loss_kwargs = False`).

Quiet for: no accumulation, a trainer that declares its scaling, a loss that divides by the accumulation count itself,
and a plain sum.

Reports: https://github.com/MakazhanAlpamys/Soup/issues/720, https://github.com/huggingface/transformers/issues/37766
"""

from trainguard.checks.update.facts import LossScaling
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(scaling: LossScaling, setup: Setup) -> Findings:
    if scaling.averages and not scaling.compensates:
        other = f", or set {scaling.declaration}" if scaling.declaration else ""
        yield RULE.warning(
            "the loss is a mean over one batch and never uses num_items_in_batch, which Trainer expects it to, "
            f"so with accumulation the loss and its gradients are {scaling.accumulation} times too large",
            fix=f"sum the loss and divide it by num_items_in_batch{other}",
            location=scaling.location,
            evidence={"accumulation": scaling.accumulation},
        )
