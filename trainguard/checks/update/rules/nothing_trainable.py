"""No parameter will receive a gradient.

Why: without gradient checkpointing, the first backward pass fails with "element 0 of tensors does not require grad".
With it, or after `requires_grad_()` is called on the loss, the run logs a loss, finishes, and has learned nothing.

It is an error, but only a warning if the backward pass runs and the step includes custom code, which may update the
weights itself. The loss is followed back to the parameters in at most the first 16 passes.

Example:
    model = PeftModel.from_pretrained(base, "my-adapter")

Fix:
    model = PeftModel.from_pretrained(base, "my-adapter", is_trainable=True)

Quiet for: a frozen model whose optimizer trains other tensors, a placeholder loss of at most 1e-6 for a batch without
targets, and losses that compute the gradients themselves or from a hook.

Reports: https://github.com/microsoft/LoRA/issues/120, https://github.com/lm-sys/FastChat/issues/581
"""

from trainguard.checks.update.facts.trainable import AllFrozen, DetachedLoss
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning")


def judge_frozen(frozen: AllFrozen, setup: Setup) -> Findings:
    message = f"Nothing is trainable: none of the model's {frozen.parameters} parameters requires a gradient"
    fix = "Call requires_grad_(True) on the part that should learn, or add an adapter, before building the optimizer"
    if frozen.inference_adapters:
        message += f". The adapter {frozen.inference_adapters[0]!r} is in inference mode"
        fix = "Load the adapter with is_trainable=True, or set inference_mode=False in its config"
    elif frozen.adapter:
        message += ". The adapter was frozen after it was added"
        fix = "Freeze the base model, or call prepare_model_for_kbit_training, before adding the adapter"
    severity: Severity = "warning" if setup.custom_update and not frozen.backward_fails else "error"
    yield RULE.finding(severity, message, fix=fix, evidence={"parameters": frozen.parameters, "trainable": 0})


def judge_loss(loss: DetachedLoss, setup: Setup) -> Findings:
    outcome = "the run will finish without learning anything" if loss.has_graph else "the backward pass fails"
    fix = (
        "Compute the loss from the outputs of the trainable layers, with no detach(), item(), argmax(), "
        "torch.tensor() or no_grad() in between"
    )
    if loss.checkpointing and not loss.has_graph:
        fix = (
            'Call model.enable_input_require_grads(), or set gradient_checkpointing_kwargs={"use_reentrant": False}. '
            f"If that does not help: {fix}"
        )
    yield RULE.finding(
        "warning" if loss.has_graph and (setup.custom_update or not setup.library_pass) else "error",
        f"The loss depends on none of the {loss.trainable} trainable parameters, so {outcome}",
        fix=fix,
        location=setup.custom_loss,
        evidence={
            "trainable": loss.trainable,
            "loss_requires_grad": loss.has_graph,
            "checkpointing": loss.checkpointing,
        },
    )
