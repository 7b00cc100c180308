"""Trainable parameters get no gradient, or do not change, over many steps.

Why: the loss can fall while only the head learns, and the rest is saved as it was loaded. Reentrant gradient
checkpointing after frozen embeddings causes that, and so do `detach` and `no_grad` in a forward pass.

At step 16 it warns if every gradient has been zero, if the model does not run at all, or if modules run but have had no
gradient. A block of any size counts if it lies before modules that do get gradients: its detached output goes into one
of them, or it is a layer in a stack whose later layers train. Otherwise at least 5 such tensors are needed, which must
be at least 10% of the trainable elements or include a whole layer. Other parameters without a gradient get a note.

It also warns 9 steps after warm-up if more than 50% of the weights have gradients but do not change, in at least 32
sampled updates. They are sampled as for `low-precision-updates-lost`.

Example:
    hidden = self.encoder(**inputs).last_hidden_state.detach()   # the encoder is still trainable

Fix: pass `use_reentrant=False` to gradient checkpointing, and remove the `detach` or `no_grad`. Freeze whatever is
not meant to learn.

Quiet for: LoRA's A matrices at the start, warm-up, and parameter groups with a learning rate of zero. An unused pooler
or head, experts that get no token and a vision tower on text-only data get a note at most. It is skipped under FSDP 1,
and if the weights are updated inside the backward pass.

Reports: https://github.com/locuslab/open-unlearning/issues/178, https://github.com/microsoft/LoRA/issues/120
"""

from trainguard.checks.update.facts.weights import GradientReach, Movements
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

# An unused pooler or head also runs without reaching the loss, but it has few tensors and is a small part of the model.
MIN_DETACHED_SHARE, MIN_DETACHED_TENSORS = 0.1, 5
# In healthy runs, single tensors with vanishing gradients stay unchanged, but not most of the model.
MAX_UNCHANGED_SHARE = 0.5
# Fewer sampled updates than this say nothing about a model.
MIN_SAMPLES = 32

_CAUSES = (
    *("nothing-trainable", "nothing-supervised", "learning-rate-zero", "nonfinite-update", "config-value-implausible"),
    *("gradients-mishandled", "reward-constant", "reward-nonfinite", "completions-truncated"),
)
_RECONNECT = (
    "Remove the detach() or no_grad() between these parameters and the loss, or pass use_reentrant=False to gradient "
    "checkpointing. Freeze them if they are not meant to learn"
)

RULE = Rule(__name__, __doc__, "warning", "note", suppressed_by=_CAUSES)


def judge_gradients(reach: GradientReach, setup: Setup) -> Findings:
    detached = [idle for idle in reach.idle if idle.ran]
    share = sum(idle.size for idle in detached) / max(reach.elements, 1)
    evidence = {"parameters": [idle.name for idle in detached[:KEPT]], "share": share}
    if len(detached) >= MIN_DETACHED_TENSORS and (share >= MIN_DETACHED_SHARE or reach.idle_layers):
        yield RULE.warning(
            f"Part of the model is not learning: {len(detached)} parameters ({share:.0%} of the trainable elements) "
            f"are used in the forward pass, but have had no gradient in {reach.steps} steps",
            fix=_RECONNECT,
            location=detached[0].name,
            evidence=evidence,
        )
    elif reach.detached_blocks:
        yield RULE.warning(
            f"Part of the model is not learning: the parameters of {some(reach.detached_blocks)} have had no gradient "
            f"in {reach.steps} steps, although the layers after them have",
            fix=_RECONNECT,
            location=reach.detached_blocks[0],
            evidence=evidence,
        )
    elif not detached and sum(idle.size for idle in reach.idle) == reach.elements:
        yield RULE.warning(
            f"The loss is computed by another model or copy: the model in the optimizer does not run, and has had no "
            f"gradient in {reach.steps} steps",
            fix="Compute the loss with the model whose parameters are in the optimizer. Update any reference to an "
            "earlier copy of it",
            location=setup.custom_loss,
            evidence={"steps": reach.steps},
        )
    elif reach.all_zero:
        yield RULE.warning(
            f"The model is not learning: every gradient has been exactly zero for {reach.steps} steps",
            fix="Look for a loss that is multiplied by zero, equal rewards within each group, or two consecutive "
            "weight matrices that are both initialised to zero",
            location=setup.custom_loss,
            evidence={"steps": reach.steps},
        )
    elif reach.idle:
        yield RULE.note(
            f"Some trainable parameters seem unused: {len(reach.idle)} have had no gradient in {reach.steps} steps",
            fix="Call requires_grad_(False) on them if this task does not use them",
            location=reach.idle[0].name,
            evidence={"parameters": [idle.name for idle in reach.idle[:KEPT]]},
        )


def judge_movements(movements: Movements, setup: Setup) -> Findings:
    unchanged = [parameter for parameter in movements.parameters if not parameter.moved]
    if sum(parameter.with_gradient for parameter in unchanged) < MIN_SAMPLES:
        return
    share = sum(parameter.size for parameter in unchanged) / sum(parameter.size for parameter in movements.parameters)
    if share > MAX_UNCHANGED_SHARE:
        yield RULE.warning(
            f"Optimizer steps do not change the weights: {len(unchanged)} of {len(movements.parameters)} sampled "
            f"parameters get gradients but stay the same, at a learning rate of {movements.learning_rate:.3g}",
            fix="Raise the learning rate or the scale of the loss, and check that the optimizer updates the "
            "parameters in place",
            location=unchanged[0].name,
            evidence={"parameters": [parameter.name for parameter in unchanged[:KEPT]], "share": share},
        )
