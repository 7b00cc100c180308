"""Trainer could not resume from the checkpoint that it has just written.

Why: that shows only after the job has been pre-empted. The first checkpoint is held against what resuming does: which
weight files it reads for this kind of model, and which classes it will unpickle.

Example:
    model.add_adapter(LoraConfig())   # it is saved as an adapter, and resumed as a whole model

Fix:
    model = get_peft_model(model, LoraConfig())

Quiet for: `save_only_model`. FSDP and DeepSpeed are skipped, and so is a file that Trainer could not read if you resume
it with code of your own.

Reports: https://github.com/huggingface/transformers/issues/34660
"""

from trainguard.facts.run import Resumability
from trainguard.rules.protocol import Findings, Rule, Setup
from trainguard.rules.wording import some

RULE = Rule(__name__, __doc__, "warning", suppressed_by=("checkpoint-incomplete",))


def judge(found: Resumability, setup: Setup) -> Findings:
    opening, evidence = f"Trainer cannot resume from {found.folder}", {"checkpoint": found.folder}
    if found.adapter_in_plain_model:
        yield RULE.warning(
            f"{opening}: it holds only an adapter, and for a model that got its adapter by add_adapter, resuming "
            "looks for whole weights",
            fix="wrap the model with peft.get_peft_model in place of model.add_adapter",
            location="model",
            evidence=evidence,
        )
    if found.renamed:
        yield RULE.warning(
            f"{opening}: saving has renamed {len(found.renamed):,} trained tensors, and resuming loads by exact name, "
            f"so they would start again: {some(found.renamed)}",
            fix="when resuming, build the model with from_pretrained(checkpoint)",
            location="model.state_dict()",
            evidence=evidence,
        )
    for file, classes in found.refused.items():
        yield RULE.warning(
            f"{opening}: {file} holds {some(classes)}, which torch.load(weights_only=True) refuses",
            fix="keep only tensors and plain Python values in that state, or call torch.serialization.add_safe_globals",
            location=file,
            evidence=evidence,
        )
