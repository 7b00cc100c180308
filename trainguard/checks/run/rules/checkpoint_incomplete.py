"""A checkpoint lacks trained tensors, holds empty ones, cannot be read, or was written only in part.

Why: saving succeeds and loading only logs the missing keys, so the training of those tensors is lost unnoticed. It
is a warning where the user's own code takes part in saving, or a distributed checkpoint lies beside the file.
`trainguard verify` reports a checkpoint whose Trainer state is missing or whose optimizer state is cut off.

Example:
    model = get_peft_model(model, LoraConfig())
    model.base_model.model.lm_head.requires_grad_(True)  # trained, and no part of the adapter

Fix: with an adapter, list such layers in `modules_to_save`. With sharded weights, gather them before saving.

Quiet for: tied weights, stored once; frozen weights; adapter-only saves; files in shards; tensors that are renamed,
split or fused on saving. Formats other than safetensors and the shards of FSDP and DeepSpeed are listed
as skipped.

Reports: https://github.com/huggingface/peft/issues/2892, https://github.com/huggingface/peft/issues/2450
"""

from trainguard.checks.run.facts.saving import Checkpoint, SavedCheckpoint
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "error", "warning")


def judge(checkpoint: Checkpoint, setup: Setup) -> Findings:
    if checkpoint.damage:
        fault = f"cannot be read: {checkpoint.damage}"
        fix = "check the disk, and that no two processes write the same folder (save_on_each_node)"
        if checkpoint.has_shards:
            fix = "check the disk, and give every rank the same output_dir"
    elif checkpoint.empty:
        fault = f"holds empty tensors: {some(checkpoint.empty)}"
        fix = "gather sharded weights before saving (for ZeRO-3, stage3_gather_16bit_weights_on_model_save)"
    elif checkpoint.missing:
        fault = (
            f"lacks {len(checkpoint.missing):,} of {checkpoint.trained:,} trained tensors: {some(checkpoint.missing)}"
        )
        fix = "save them or freeze them; with an adapter, list their layers in modules_to_save"
    else:
        return
    yield RULE.finding(
        "warning" if checkpoint.custom or checkpoint.has_shards else "error",
        f"{checkpoint.folder} {fault}",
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
            f"the checkpoint is not whole, so Trainer cannot resume from it: {some(checkpoint.faults)}",
            fix=f"resume from another checkpoint; if you need only the weights, verify with --ignore {RULE.id}",
            location=checkpoint.folder,
            evidence={"checkpoint": checkpoint.folder, "faults": list(checkpoint.faults)},
        )
