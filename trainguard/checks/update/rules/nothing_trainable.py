"""No parameter will receive a gradient.

Why: without gradient checkpointing the first backward pass fails with "element 0 of tensors does not require grad".
With it, or once `requires_grad_()` is called on the loss, the run logs a loss, finishes, and has learnt nothing.
It is a warning where the backward pass runs and your own code, which may update the weights itself, is in the step.

Example:
    model = PeftModel.from_pretrained(base, "my-adapter")

Fix:
    model = PeftModel.from_pretrained(base, "my-adapter", is_trainable=True)

Quiet for: a frozen model whose optimizer trains other tensors, a stand-in loss of zero for a batch without targets,
and losses that fill the gradients themselves or from a hook.

Reports: https://github.com/microsoft/LoRA/issues/120, https://github.com/lm-sys/FastChat/issues/581
"""

from trainguard.checks.update.facts import AllFrozen, LossCutOff
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning")


def judge_frozen(frozen: AllFrozen, setup: Setup) -> Findings:
    message = f"none of the model's {frozen.parameters} parameters requires a gradient, so this run can learn nothing"
    fix = "call requires_grad_(True) on the part that should learn, or add an adapter, before building the optimizer"
    if frozen.inference_adapters:
        message += f"; the adapter {frozen.inference_adapters[0]!r} is in inference mode"
        fix = "load the adapter with is_trainable=True, or set inference_mode=False in its config"
    elif frozen.adapter:
        message += "; the adapter was frozen after it was added"
        fix = "freeze the base model, as prepare_model_for_kbit_training does, before the adapter is added"
    severity: Severity = "warning" if setup.custom_update and not frozen.backward_fails else "error"
    yield RULE.finding(severity, message, fix=fix, evidence={"parameters": frozen.parameters, "trainable": 0})


def judge_loss(cut: LossCutOff, setup: Setup) -> Findings:
    outcome = "the run will finish without learning anything" if cut.has_graph else "its backward pass fails"
    fix = (
        "compute the loss from the outputs of the trainable layers, with no detach(), item(), argmax(), "
        "torch.tensor() or no_grad() on the way"
    )
    if cut.checkpointing and not cut.has_graph:
        fix = (
            'call model.enable_input_require_grads(), or set gradient_checkpointing_kwargs={"use_reentrant": False}; '
            f"otherwise {fix}"
        )
    yield RULE.finding(
        "warning" if cut.has_graph and (setup.custom_update or not setup.library_pass) else "error",
        f"the loss depends on none of the {cut.trainable} trainable parameters, so {outcome}",
        fix=fix,
        location=setup.custom_loss,
        evidence={"trainable": cut.trainable, "loss_requires_grad": cut.has_graph, "checkpointing": cut.checkpointing},
    )
