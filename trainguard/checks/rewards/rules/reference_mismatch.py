"""At the first step of a fresh run, the reference is not a frozen copy of the policy.

Why: DPO, KTO and the KL term of GRPO measure the policy against its reference. If that is another checkpoint, such as
the base model under a fine-tuned policy, the run pulls the policy towards it. If it is the policy itself, the ratio
stays at 1 and nothing restrains the updates.

Example:
    model.load_state_dict(fine_tuned)   # the trainer loads its reference again from the model's name
    DPOTrainer(model, ...)

Fix: save the policy as it is before training, and load both from that folder. Merge an adapter that is already trained.

Quiet for: a resumed run, and the noise of dropout and half precision. A reference that was loaded under another name
is taken as meant, and is a note. `check` compares weights only where it has them.

Reports: https://github.com/YiyangZhou/POVID/issues/11
"""

from trainguard.checks.rewards.facts import Reference
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note")

NOISE = {"full": 1e-3, "half": 0.05, "quantised": 0.25}
"""In nats a token. Two passes of one model differ by less."""
_CAUSES = {
    "model": ("", "load the reference from the checkpoint that the policy starts from, in the same way"),
    "adapter off": (
        "; the reference is the model with its adapter off, and the adapter already changes it",
        "merge the adapter that is already trained into the model, and train a new one",
    ),
    "stored": (
        "; the reference's are stored in the data, and are of another model or of other tokens",
        "remove the stored columns and the data's cache, so that they are computed again",
    ),
}


def judge(reference: Reference, setup: Setup) -> Findings:
    if reference.shared:
        yield RULE.warning(
            f"the reference model shares the trained weight {reference.shared} with the policy, so it moves with it",
            fix="pass a frozen copy as ref_model, or none",
            location="ref_model",
            evidence={"parameter": reference.shared},
        )
        return
    has_gap = reference.gap is not None and reference.gap > NOISE[reference.precision]
    if not (has_gap or reference.differing):
        return
    facts = [f"their log probabilities differ by {reference.gap:.2g} nats a token"] if has_gap else []
    facts += [f"their weights differ in {reference.differing}"] if reference.differing else []
    (cause, fix), (policy, other) = _CAUSES[reference.kind], reference.names
    is_meant = bool(other) and other != policy
    if is_meant:
        cause, fix = f"; the reference is {other}", f"nothing, if that is meant; or else {fix}"
    yield RULE.finding(
        "note" if is_meant else "warning",
        f"before any update, the reference is not the policy: {', and '.join(facts)}{cause}",
        fix=fix,
        location="ref_model",
        evidence={"gap": reference.gap, "parameter": reference.differing},
    )
