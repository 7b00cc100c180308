"""The optimizer holds none of the model's trainable parameters, or only some.

Why: an optimizer keeps the tensors that it was given. Adapters, a new head and layers that are unfrozen later get
gradients and never move, while the run logs a loss and finishes. Holding none is an error. If your own code runs
during a step, it is a warning, for those parameters that the first step leaves as they are.
So are parameters of the loss outside the model, as in a loss module or a plain list of layers, that get
gradients and never change.

Example:
    optimizer = AdamW(model.parameters())
    model = get_peft_model(model, config)

Fix:
    model = get_peft_model(model, config)
    optimizer = AdamW(model.parameters())

Quiet for: wrapped and layer-wise optimizers, and several optimizers that share the work; teachers.
One that holds master copies or flat buffers is skipped, unless it is DeepSpeed's.

Reports: https://github.com/adapter-hub/adapters/issues/260, https://github.com/huggingface/transformers/pull/3532
"""

from trainguard.checks.update.facts import OptimizerGap, StrayParameters
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "error", "warning")


def judge(gap: OptimizerGap, setup: Setup) -> Findings:
    count = len(gap.missed)
    everything = count == gap.trainable
    share = f"holds none of the {count}" if everything else f"lacks {count} of the {gap.trainable}"
    message = (
        f"the optimizer {share} trainable parameters, so {gap.missed_values:,} of {gap.trainable_values:,} values "
        f"will never change: {some(gap.missed)}"
    )
    if gap.strays:
        message += f". It holds {gap.strays} that are not in the model"
    yield RULE.finding(
        "error" if everything and not (gap.trains_others or setup.custom_update) else "warning",
        message,
        fix="build the optimizer after the last change to the model, or add these with optimizer.add_param_group(); "
        "if they should stay as they are, call requires_grad_(False) on them",
        step=gap.step,
        location=gap.missed[0],
        evidence={"missed": count, "trainable": gap.trainable, "strays": gap.strays, "names": [*gap.missed[:KEPT]]},
    )


def judge_strays(strays: StrayParameters, setup: Setup) -> Findings:
    yield RULE.warning(
        f"the loss has {len(strays.names)} trainable parameters that are not registered in the model, so the optimizer "
        f"lacks them, and {strays.updates} updates have left them as they were: {some(strays.names)}",
        fix="make them attributes of the model before the optimizer is built; a list must be an nn.ModuleList",
        location=setup.custom_loss or "model.forward",
        evidence={"names": [*strays.names[:KEPT]]},
    )
