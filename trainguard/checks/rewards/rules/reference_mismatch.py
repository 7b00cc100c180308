"""At the first step of a new run, the reference model is not a frozen copy of the policy.

Why: DPO, KTO and the KL term of GRPO compare the policy with its reference. If the reference is another checkpoint,
such as the base model of a fine-tuned policy, training pulls the policy towards it. If it is the policy itself, the
probability ratio stays at 1 and nothing limits the updates.

The rule compares the first 1,024 values of about 8 weight matrices, and the log probabilities of the first batch. These
may differ by 0.001 nats per token in float32 on a CPU, by 0.25 for a quantized model, and by 0.05 otherwise. `check`
compares only the weights, and only if it has loaded them.

Example:
    model.load_state_dict(fine_tuned)   # the trainer reloads its reference by the model's name
    DPOTrainer(model, ...)

Fix: save the policy before training, and load both models from that folder. Merge an adapter that is already trained.

Quiet for: a resumed run, and the noise of dropout and half precision. A reference that was loaded under another name
than the policy is probably intended, and is a note.

Reports: https://github.com/YiyangZhou/POVID/issues/11
"""

from trainguard.checks.rewards.facts import Reference
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__, __doc__, "warning", "note", otherwise="the loss uses no reference model, or the policy is already trained"
)

MAX_NOISE = {"full": 1e-3, "half": 0.05, "quantized": 0.25}
"""In nats per token. Two forward passes of the same model differ by less."""
_CAUSES = {
    "model": ("", "Load ref_model from the same checkpoint as the policy, with the same options"),
    "adapter off": (
        ". The reference is the model with its adapter disabled, and the adapter already changes the outputs",
        "Merge the adapter that is already trained (merge_and_unload), and train a new one",
    ),
    "stored": (
        ". The reference log probabilities are stored in the dataset, and come from another model or other tokens",
        "Remove the stored reference columns and the dataset's cache, so that they are computed again",
    ),
}


def judge(reference: Reference, setup: Setup) -> Findings:
    if reference.shared:
        yield RULE.warning(
            f"The reference model is not frozen: it shares the trained weight {reference.shared} with the policy, so "
            "it moves with it",
            fix="Pass a separate copy of the model as ref_model, or pass ref_model=None",
            location="ref_model",
            evidence={"parameter": reference.shared},
        )
        return
    has_gap = reference.gap is not None and reference.gap > MAX_NOISE[reference.precision]
    if not (has_gap or reference.differing):
        return
    differences = [f"their log probabilities differ by {reference.gap:.2g} nats per token"] if has_gap else []
    differences += [f"their weights differ in {reference.differing}"] if reference.differing else []
    (cause, fix), (policy_name, reference_name) = _CAUSES[reference.kind], reference.names
    may_be_intended = bool(reference_name) and reference_name != policy_name
    if may_be_intended:
        cause, fix = f". The reference was loaded from {reference_name}", f"{fix}, unless the difference is intended"
    yield RULE.finding(
        "note" if may_be_intended else "warning",
        f"The reference model differs from the policy before the first update: {', and '.join(differences)}{cause}",
        fix=fix,
        location="ref_model",
        evidence={"gap": reference.gap, "parameter": reference.differing},
    )
