"""A checkpoint is missing trained tensors, has empty tensors, is unreadable, or was only partly written.

Why: saving succeeds, and loading only logs the missing keys, so what those tensors learned is lost without an error.
After each checkpoint, its safetensors headers are compared with the trained parameters. Values are not compared. It is
a warning instead of an error if custom code takes part in saving, or if the folder also has a distributed checkpoint.
`trainguard verify` reports a checkpoint whose Trainer state is missing or whose optimizer state is truncated.

Example:
    model = get_peft_model(model, LoraConfig())
    model.base_model.model.lm_head.requires_grad_(True)  # trained, but not part of the adapter

Fix: with an adapter, list such layers in `modules_to_save`. With sharded weights, gather them before saving.

Quiet for: tied weights, which are stored once; frozen weights; adapter-only saves; sharded files; tensors that saving
renames, splits or fuses, if the stored tensors with unknown names are at least as large as the missing ones. Formats
other than safetensors and the shards of FSDP and DeepSpeed are listed as skipped.

Reports: https://github.com/huggingface/peft/issues/2892, https://github.com/huggingface/peft/issues/2450
"""

from trainguard.checks.run.facts.saving import Checkpoint, SavedCheckpoint
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no Trainer wrote a checkpoint in this process")


def judge(checkpoint: Checkpoint, setup: Setup) -> Findings:
    if checkpoint.damage:
        message = f"Damaged checkpoint: {checkpoint.folder} cannot be read: {checkpoint.damage}"
        fix = "Free up disk space if the disk is full. If several nodes share this folder, set save_on_each_node=False"
        if checkpoint.has_shards:
            fix = "Free up disk space if the disk is full, and give every rank the same output_dir"
    elif checkpoint.empty:
        message = f"Weights were not saved: {checkpoint.folder} has empty tensors: {some(checkpoint.empty)}"
        fix = "Gather sharded weights before saving (for ZeRO-3, set stage3_gather_16bit_weights_on_model_save)"
    elif checkpoint.missing:
        message = (
            f"Trained weights were not saved: {checkpoint.folder} lacks {len(checkpoint.missing):,} of "
            f"{checkpoint.trained:,} trained tensors: {some(checkpoint.missing)}"
        )
        fix = "Save these tensors or freeze them. With a PEFT adapter, add their layers to modules_to_save"
    else:
        return
    yield RULE.finding(
        "warning" if checkpoint.custom or checkpoint.has_shards else "error",
        message,
        fix=fix,
        location=checkpoint.custom,
        evidence={
            "checkpoint": checkpoint.folder,
            "missing": list(checkpoint.missing[:KEPT]),
            "empty": list(checkpoint.empty[:KEPT]),
        },
    )


def judge_saved(checkpoint: SavedCheckpoint, setup: Setup) -> Findings:
    if checkpoint.faults:
        yield RULE.finding(
            "error" if checkpoint.certain else "warning",
            f"Incomplete checkpoint, which Trainer cannot resume from: {some(checkpoint.faults)}",
            fix=f"Resume from another checkpoint. If you need only the weights, verify with --ignore {RULE.id}",
            location=checkpoint.folder,
            evidence={"checkpoint": checkpoint.folder, "faults": list(checkpoint.faults)},
        )
