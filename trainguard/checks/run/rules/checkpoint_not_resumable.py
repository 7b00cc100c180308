"""Trainer cannot resume from the requested checkpoint, or from the one that it has just written.

Why: you would otherwise find out only after the job has been preempted and has waited in the queue again. `check`
follows `resume_from_checkpoint`, and reports an error if the checkpoint is missing, half-written or from a different
model. A live run inspects its first checkpoint, and warns if resuming would not read its weight files or would refuse
to unpickle its state, or if a replaced `state_dict` would keep PEFT from loading the adapter.
Under FSDP and DeepSpeed, the shards of the first node must be present and complete.

Example:
    model.add_adapter(LoraConfig())   # saved as an adapter, but resumed as a full model

Fix:
    model = get_peft_model(model, LoraConfig())

Quiet for: `save_only_model`. A file that Trainer could not read is skipped if custom code resumes it.

Reports: https://github.com/huggingface/transformers/issues/34660
"""

from trainguard.checks.run.facts.resuming import Resumability, UnusableCheckpoint
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(
    __name__,
    __doc__,
    "error",
    "warning",
    otherwise="no Trainer wrote a full checkpoint in this process",
    suppressed_by=("checkpoint-incomplete",),
)


def judge(found: Resumability, setup: Setup) -> Findings:
    opening, evidence = f"Trainer cannot resume from {found.folder}", {"checkpoint": found.folder}
    severity: Severity = "error" if found.planned else "warning"
    if found.faults:
        yield RULE.warning(
            f"{opening}: {some(found.faults)}",
            fix="Give every rank the same output_dir, free up disk space if the disk is full, and do not move or "
            "delete the files that FSDP or DeepSpeed writes",
            location="args.output_dir",
            evidence={**evidence, "faults": list(found.faults)},
        )
    if found.misshapen:
        yield RULE.finding(
            severity,
            f"{opening}: {len(found.misshapen):,} trained tensors have a different size in the "
            f"checkpoint: {some(found.misshapen)}",
            fix="Build the model and its adapter as the saved run did, or start a new run",
            location="resume_from_checkpoint",
            evidence=evidence,
        )
    if found.adapter_in_plain_model:
        yield RULE.finding(
            severity,
            f"{opening}: it contains only an adapter, but the model is not a PeftModel, so resuming "
            "looks for full weights",
            fix="Wrap the model with peft.get_peft_model (use_peft in a config) instead of calling model.add_adapter",
            location="model",
            evidence=evidence,
        )
    if found.renamed:
        yield RULE.warning(
            f"{opening}: saving renamed {len(found.renamed):,} trained tensors, but resuming loads by exact name, "
            f"so they would lose their trained values: {some(found.renamed)}",
            fix="Build the model with from_pretrained(checkpoint) when you resume",
            location="model.state_dict()",
            evidence=evidence,
        )
    if found.state_dict_at:
        yield RULE.warning(
            f"{opening}: model.state_dict is replaced, and lacks the names by which PEFT loads an adapter, so the "
            "adapter's weights would not be restored",
            fix="Remove the replacement of model.state_dict. A PeftModel already saves only its adapter",
            location=found.state_dict_at,
            evidence=evidence,
        )
    for file, classes in found.refused.items():
        yield RULE.finding(
            severity,
            f"{opening}: {file} contains {some(classes)}, which torch.load(weights_only=True) refuses to load",
            fix="Keep only tensors and plain Python values in that state, or call torch.serialization.add_safe_globals",
            location=file,
            evidence=evidence,
        )


def judge_unusable(found: UnusableCheckpoint, setup: Setup) -> Findings:
    fix = f"Resume from {found.whole}" if found.whole else "Set resume_from_checkpoint to a complete checkpoint"
    if found.folder is not None:
        message = f"Trainer cannot resume from {found.folder}: {some(found.faults)}"
        if found.asked is True and found.whole:
            fix += f", or move the broken checkpoint out of {found.output_dir}"
    elif found.asked is True:
        message = f"No checkpoint to resume: resume_from_checkpoint is true, but {found.output_dir} has none"
        fix = "Set output_dir to the folder of the saved run"
    else:
        message = f"No checkpoint to resume: resume_from_checkpoint is {found.asked!r}, and there is no such folder"
        if str(found.asked).lower() == "true":
            message += ". On a command line or in quotes, true is read as a folder name"
            fix += ", or write `resume_from_checkpoint: true` in the config file"
    yield RULE.finding(
        "error" if found.certain else "warning",
        message,
        fix=f"{fix}. To start from step 0, remove resume_from_checkpoint",
        location="args.resume_from_checkpoint",
        evidence={"key": "resume_from_checkpoint", "checkpoint": found.folder, "faults": list(found.faults)},
    )
