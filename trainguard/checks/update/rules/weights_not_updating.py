"""Trainable parameters get no gradient, or do not move, over many steps.

Why: the loss can fall while only the head learns, and the rest is saved as it was loaded. Reentrant gradient
checkpointing behind frozen embeddings does that, and so do `detach` and `no_grad` in a forward pass. Parameters that
the batches never use, or that are a small part of the model and no whole block of it, get a note.

Example:
    hidden = self.encoder(**inputs).last_hidden_state.detach()   # the encoder is still trainable

Fix: pass `use_reentrant=False` to gradient checkpointing, and remove the `detach` or `no_grad`. Freeze what is
not meant to learn.

Quiet for: LoRA's A matrices at the start, warm-up, idle experts, and groups with a learning rate of zero.

Reports: https://github.com/locuslab/open-unlearning/issues/178, https://github.com/microsoft/LoRA/issues/120
"""

from trainguard.checks.update.facts import GradientReach, Movements
from trainguard.core.rule import Findings, Rule, Setup

# A pooler or a spare head runs without reaching the loss too, but is a few tensors and a small part of what trains.
CUT_OFF_SHARE, CUT_OFF_TENSORS = 0.1, 5
# Single tensors with vanishing gradients stand still in healthy runs; most of a model does not.
STILL_SHARE = 0.5
# Fewer sampled updates than this say nothing about a model.
FEWEST_SAMPLES = 32

_CAUSES = (
    "nothing-trainable",
    "nothing-supervised",
    "learning-rate-zero",
    "nonfinite-update",
    "config-value-implausible",
    "gradients-mishandled",
    "reward-constant",
    "reward-nonfinite",
    "completions-truncated",
)

RULE = Rule(__name__, __doc__, "warning", "note", suppressed_by=_CAUSES)


def judge_reach(reach: GradientReach, setup: Setup) -> Findings:
    cut_off = [idle for idle in reach.idle if idle.ran]
    share = sum(idle.size for idle in cut_off) / max(reach.elements, 1)
    if len(cut_off) >= CUT_OFF_TENSORS and (share >= CUT_OFF_SHARE or reach.idle_block):
        yield RULE.warning(
            f"{len(cut_off)} parameters ({share:.0%} of the trainable elements) are used in the forward pass, "
            f"but have had no gradient in {reach.steps} steps",
            fix="pass use_reentrant=False to gradient checkpointing, or remove the detach or no_grad between "
            "them and the loss; freeze them if they are not meant to learn",
            location=cut_off[0].name,
            evidence={"parameters": [idle.name for idle in cut_off[:20]], "share": share},
        )
    elif not cut_off and sum(idle.size for idle in reach.idle) == reach.elements:
        yield RULE.warning(
            f"the model has had no gradient at all in {reach.steps} steps, and does not run: the loss is computed by "
            "another model or copy",
            fix="compute the loss with the model that the optimizer holds, and renew any reference that was kept to an "
            "earlier one",
            location=setup.custom_loss,
            evidence={"steps": reach.steps},
        )
    elif reach.all_zero:
        yield RULE.warning(
            f"every gradient has been exactly zero for {reach.steps} steps, so the model learns nothing",
            fix="check that the loss depends on the model: a factor of zero, equal rewards within each group, or two "
            "matrices in a row that both start at zero",
            location=setup.custom_loss,
            evidence={"steps": reach.steps},
        )
    elif reach.idle:
        yield RULE.note(
            f"{len(reach.idle)} trainable parameters have had no gradient in {reach.steps} steps",
            fix="freeze them if this task does not use them",
            location=reach.idle[0].name,
            evidence={"parameters": [idle.name for idle in reach.idle[:20]]},
        )


def judge_movements(movements: Movements, setup: Setup) -> Findings:
    still = [parameter for parameter in movements.parameters if not parameter.moved]
    if sum(parameter.pushed for parameter in still) < FEWEST_SAMPLES:
        return
    share = sum(parameter.size for parameter in still) / sum(parameter.size for parameter in movements.parameters)
    if share > STILL_SHARE:
        yield RULE.warning(
            f"{len(still)} of {len(movements.parameters)} sampled parameters get gradients, but the optimizer's steps "
            f"leave them as they are, at a learning rate of {movements.rate:.3g}",
            fix="raise the learning rate or the scale of the loss, and check that the optimizer writes in place",
            location=still[0].name,
            evidence={"parameters": [parameter.name for parameter in still[:20]], "share": share},
        )
