"""Runs on each rank under FSDP2 or ZeRO. Rank 0 writes what the probes and the trial evaluation found."""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

from tests import kit
from tests.gpu import kit as gpu

RULES = {"future-token-leak", "cross-row-leak", "padding-leak", "reshape-mixes-axes", "eval-would-fail"}


def outcome(folder, change=lambda net: None, compute_metrics=lambda result: {"rows": len(result.label_ids)}):
    """The arguments come first, as they turn `zero.Init` on."""
    args = kit.arguments(folder / "run", use_cpu=False, bf16=True, max_steps=1, eval_strategy="steps", eval_steps=2)
    net = gpu.loaded(folder, device_map=None, attn_implementation="flash_attention_2", dtype=torch.bfloat16)
    change(net)
    built = hf.Trainer(net, args, kit.collate, kit.rows(), kit.rows(8, seed=1), compute_metrics=compute_metrics)
    callback = kit.guard(built, **gpu.UNTRAINED)
    try:
        built.train()
    except AttributeError:
        assert "eval-would-fail" in kit.loud(callback.report)
    report = callback.report
    skipped = {entry.rule: entry.reason for entry in report.skipped if entry.rule in RULES}
    return {"loud": kit.loud(report), "skipped": skipped, "checked": sorted(RULES.intersection(report.checked))}


def mix_rows(net):
    net.model.layers[1].mlp.register_forward_hook(lambda module, args, x: x + x.mean(0))


def look_ahead(net):
    net.model.layers[1].self_attn.is_causal = False


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = {
        "healthy": outcome(folder),
        "hook": outcome(folder, mix_rows),
        "bidirectional": outcome(folder, look_ahead),
        "metrics": outcome(folder, compute_metrics=lambda result: result.logits),
    }
    if torch.distributed.get_rank() == 0:
        (folder / "found.json").write_text(json.dumps(found))
