"""Some or all of the model's trainable parameters are not in the optimizer.

Why: an optimizer keeps the tensors that it was given. Adapters, a new head and layers that are unfrozen later get
gradients but never change, while the run logs a loss and finishes.

It is an error if all of them are missing, and a warning if some are. If custom code runs during a step, it is a warning
for those parameters that the first step leaves unchanged. It also warns about parameters outside the model, as in a
loss module or a plain list of layers, that get gradients and are unchanged after 4 updates.

Example:
    optimizer = AdamW(model.parameters())
    model = get_peft_model(model, config)

Fix:
    model = get_peft_model(model, config)
    optimizer = AdamW(model.parameters())

Quiet for: wrapped and layer-wise optimizers, several optimizers that share the parameters, and teacher models.
An optimizer that keeps master copies or flat buffers is skipped, unless it is DeepSpeed's.

Reports: https://github.com/adapter-hub/adapters/issues/260, https://github.com/huggingface/transformers/pull/3532
"""

from trainguard.checks.update.facts.trainable import OptimizerCoverage, UnregisteredParameters
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "error", "warning")


def judge(coverage: OptimizerCoverage, setup: Setup) -> Findings:
    if not (missed := coverage.missed):
        return
    everything = len(missed) == coverage.trainable
    share = "holds none" if everything else f"lacks {len(missed)}"
    message = (
        f"The optimizer {share} of the {coverage.trainable} trainable parameters, so {coverage.missed_values:,} of "
        f"{coverage.trainable_values:,} values will never change: {some(missed)}"
    )
    if coverage.foreign:
        message += f". It holds {coverage.foreign} other parameters that are not in the model"
    yield RULE.finding(
        "error" if everything and not (coverage.trains_others or setup.custom_update) else "warning",
        message,
        fix="Build the optimizer after the last change to the model, or add these parameters with "
        "optimizer.add_param_group(). If they should not be trained, call requires_grad_(False) on them",
        step=coverage.step,
        location=missed[0],
        evidence={
            "missed": len(missed),
            "trainable": coverage.trainable,
            "strays": coverage.foreign,
            "names": [*missed[:KEPT]],
        },
    )


def judge_unregistered(parameters: UnregisteredParameters, setup: Setup) -> Findings:
    yield RULE.warning(
        f"The loss uses {len(parameters.names)} trainable parameters that are not registered in the model, so the "
        f"optimizer does not train them. They are unchanged after {parameters.updates} updates: "
        f"{some(parameters.names)}",
        fix="Make them attributes of the model before building the optimizer. Use nn.ModuleList for a list of layers",
        location=setup.custom_loss or "model.forward",
        evidence={"names": [*parameters.names[:KEPT]]},
    )
