"""A setting has a legal value that cannot be meant.

Why: nothing refuses a learning rate of 2e4, a warm-up that outlasts the run, a DPO `beta` of 0, or AdamW on float16
weights. The run takes all its time, and ends with a ruined or an unchanged model. Live, the values are those of the
optimizer that really trains.

Example:
    learning_rate: 2e4

Fix:
    learning_rate: 2e-4

Quiet for: optimizers whose rate is about 1 by design; float16 weights that are frozen, or have float32 copies; a `beta`
of 0 that only switches a penalty off. A long warm-up in a trial of under 16 steps is a note.
"""

from collections.abc import Iterator

from trainguard.checks.config.facts import Recipe
from trainguard.checks.update.rules._suspects import USUAL_RATES, half_weights
from trainguard.core.facts.setup import Hyperparameters
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note", commands=("check",))

# One step of Adam at this rate replaces a weight by noise.
ABSURD_RATE = 0.5
TRIAL_STEPS = 16


def judge(setup: Setup, _: Setup) -> Findings:
    given = setup.hyperparameters
    for key, message, fix in _faults(given):
        place = f"args.{key}" if setup.args is not None and hasattr(setup.args, key) else key
        yield RULE.warning(message, fix=fix, location=place, evidence={"key": key})
    if given.steps and given.warmup >= given.steps > 1:
        share = given.steps / given.warmup
        yield RULE.finding(
            "note" if given.steps < TRIAL_STEPS else "warning",
            f"the warm-up takes {given.warmup:,} steps and the whole run has {given.steps:,}, so the learning rate "
            f"never decays, and ends at {share:.0%} of its peak",
            fix=f"set warmup_steps to about {max(given.steps // 10, 1):,}, a tenth of the run",
            location="args.warmup_steps",
            evidence={"key": "warmup_steps", "warmup": given.warmup, "steps": given.steps},
        )


def judge_recipe(recipe: Recipe, setup: Setup) -> Findings:
    """A check builds no optimizer, and switches sharding off."""
    given, key = recipe.training, "dtype" if recipe.training["dtype"] else "torch_dtype"
    protected = any(given[name] for name in ("fp16", "use_peft", "load_in_4bit", "load_in_8bit", "deepspeed", "fsdp"))
    protected |= recipe.sharding.kind is not None or recipe.launch["mixed_precision"] == "fp16"
    if given[key] == "float16" and not protected and str(given["optim"] or "adamw_torch").startswith("adamw_torch"):
        yield RULE.warning(
            "the trained weights are float16, in which AdamW's squared gradients round to zero, so it divides by zero",
            fix=f"set {key}: bfloat16, or float32 with fp16: true",
            location=given.where(key),
            evidence={"key": key},
        )


def _faults(given: Hyperparameters) -> Iterator[tuple[str, str, str]]:
    rate = given.rate or 0
    if given.adam and rate >= ABSURD_RATE:
        message = f"the learning rate is {rate:g}, far too high: Adam moves each weight by about that much in one step"
        yield "learning_rate", message, f"look at the exponent's sign; pretrained models take {USUAL_RATES}"
    elif given.adam and rate * given.decay >= 0.1:
        message = f"weight_decay is {given.decay:g}, so each step takes {rate * given.decay:.0%} off every weight"
        yield "weight_decay", message, "set it between 0 and 0.1"
    if given.adam and given.epsilon >= 1:
        yield "adam_epsilon", f"Adam's epsilon is {given.epsilon:g}, which divides every update", "set it to 1e-8"
    if suspect := half_weights(given):
        yield given.half[0], *suspect
    if given.preference_beta == 0:
        yield (
            "beta",
            "beta is 0, which multiplies the whole preference loss, so every gradient is zero",
            "set beta: 0.1",
        )
    if given.lora_alpha == 0:
        yield "lora_alpha", "lora_alpha is 0, so the adapter's output is scaled to zero", "set it to twice the rank"
    if given.smoothing >= 0.9:
        message = f"label smoothing is {given.smoothing:g}, so the targets say next to nothing of the labels"
        yield "label_smoothing_factor", message, "set it to 0.1 or less"
    if given.dropout[0] >= 0.9:
        message = f"this dropout removes {given.dropout[0]:.0%} of its input"
        yield given.dropout[1], message, "give the share that is dropped, not the share that is kept"
