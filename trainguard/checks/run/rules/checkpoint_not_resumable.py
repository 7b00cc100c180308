"""Trainer cannot resume from the checkpoint that the job asks for, or from the one that it has just written.

Why: that shows only after the job has been pre-empted and has waited for its machine again. `check` follows
`resume_from_checkpoint`, and gives an error for a checkpoint that is missing, half-written or of another model. In a
live run, the first checkpoint is compared with what resuming does: which weight files it reads for this kind of model,
and which classes it will unpickle. Under FSDP and DeepSpeed, the shards of the first machine must be there and whole.
That is a warning.

Example:
    model.add_adapter(LoraConfig())   # it is saved as an adapter, and resumed as a whole model

Fix:
    model = get_peft_model(model, LoraConfig())

Quiet for: `save_only_model`. A file that Trainer could not read is skipped if you resume it with code of your own.

Reports: https://github.com/huggingface/transformers/issues/34660
"""

from trainguard.checks.run.facts.resuming import Resumability, UnusableCheckpoint
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", suppressed_by=("checkpoint-incomplete",))


def judge(found: Resumability, setup: Setup) -> Findings:
    opening, evidence = f"Trainer cannot resume from {found.folder}", {"checkpoint": found.folder}
    severity: Severity = "error" if found.planned else "warning"
    if found.faults:
        yield RULE.warning(
            f"{opening}: {some(found.faults)}",
            fix="give every rank the same output_dir, check the disk, and keep the files that FSDP or DeepSpeed writes",
            location="args.output_dir",
            evidence={**evidence, "faults": list(found.faults)},
        )
    if found.misshapen:
        yield RULE.finding(
            severity,
            f"{opening}: {len(found.misshapen):,} trained tensors have another size there: {some(found.misshapen)}",
            fix="build the model and its adapter as the saved run did, or start a new run",
            location="resume_from_checkpoint",
            evidence=evidence,
        )
    if found.adapter_in_plain_model:
        yield RULE.finding(
            severity,
            f"{opening}: it holds only an adapter, and for a model that is no PeftModel, resuming "
            "looks for whole weights",
            fix="wrap the model with peft.get_peft_model (use_peft in a config), and not with model.add_adapter",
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
        yield RULE.finding(
            severity,
            f"{opening}: {file} holds {some(classes)}, which torch.load(weights_only=True) refuses",
            fix="keep only tensors and plain Python values in that state, or call torch.serialization.add_safe_globals",
            location=file,
            evidence=evidence,
        )


def judge_unusable(found: UnusableCheckpoint, setup: Setup) -> Findings:
    fix = f"resume from {found.whole}" if found.whole else "name a whole checkpoint"
    if found.folder is not None:
        message = f"Trainer cannot resume from {found.folder}: {some(found.faults)}"
        if found.asked is True and found.whole:
            fix = f"move that folder out of {found.output_dir}, or {fix}"
    elif found.asked is True:
        message = f"there is no checkpoint to resume in {found.output_dir}, and resume_from_checkpoint is true"
        fix = "set output_dir to the folder of the saved run"
    else:
        message = f"there is no checkpoint to resume: resume_from_checkpoint names {found.asked!r}, which is no folder"
        if str(found.asked).lower() == "true":
            message += "; on a command line and in quotes, true is a folder's name"
            fix += ", or write `resume_from_checkpoint: true` in the config file"
    yield RULE.finding(
        "error" if found.certain else "warning",
        message,
        fix=f"{fix}; to start from step 0, leave resume_from_checkpoint out",
        location="args.resume_from_checkpoint",
        evidence={"key": "resume_from_checkpoint", "checkpoint": found.folder, "faults": list(found.faults)},
    )
