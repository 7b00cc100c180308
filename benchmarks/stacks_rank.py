"""What `stacks.py` runs on each rank: `-m benchmarks.stacks_rank MODEL FOLDER`. The launcher chooses the stack."""

import gc
import json
import os
import statistics
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch.distributed.tensor import DTensor

import trainguard
from benchmarks.stacks import BAD_ROW
from tests.gpu import devices
from trainguard.probes import model_dry_run

STEPS = 24
kit: Any = import_module("tests.kit")


class Syncs(hf.TrainerCallback):
    def __init__(self, count: Callable[[], int]) -> None:
        self.count = count
        self.totals: list[int] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.totals.append(self.count())


def build(source: Path, folder: Path, rows: list[dict[str, list[int]]]) -> Any:
    hf.set_seed(0)
    schedule = {"eval_strategy": "steps", "eval_steps": STEPS // 2, "save_strategy": "steps", "save_steps": STEPS // 2}
    # The arguments come first, so that the model is sharded as it loads.
    args = kit.arguments(folder, use_cpu=False, bf16=True, dataloader_pin_memory=True, max_steps=STEPS, **schedule)
    if args.deepspeed_plugin is not None:  # The default bucket of 1 GB would hide all else behind its peak.
        args.deepspeed_plugin.deepspeed_config["zero_optimization"]["reduce_bucket_size"] = "auto"
    model = hf.AutoModelForCausalLM.from_pretrained(source, device_map="auto" if args.world_size == 1 else None)
    trainer = hf.Trainer(model, args, kit.collate, rows, kit.rows(8, seed=1), hf.AutoTokenizer.from_pretrained(source))
    trainer.remove_callback(hf.PrinterCallback)
    trainer._get_train_sampler = lambda dataset=None: torch.utils.data.SequentialSampler(rows)
    return trainer


def train(trainer: Any) -> tuple[dict[str, Any], int, int]:
    """All that a guard must not change, the syncs of the median step, and the peak of memory that training adds."""
    with devices.counting_syncs() as count:
        trainer.add_callback(syncs := Syncs(count))
        peak = devices.peak_of(trainer.train)
    parts = (getattr(parameter, "ds_tensor", parameter).detach() for parameter in trainer.model.parameters())
    outcome = {
        "weights": [(p.to_local() if isinstance(p, DTensor) else p).float().cpu().numpy().tobytes() for p in parts],
        "losses": [(entry.get("loss"), entry.get("eval_loss")) for entry in trainer.state.log_history],
        "random streams": (kit.random_state(), torch.cuda.get_rng_state().tolist()),
    }
    return outcome, statistics.median_high(after - before for before, after in pairwise(syncs.totals)), peak


def stopped_for(trainer: Any) -> list[Any]:
    trainguard.attach(trainer)
    try:
        trainer.train()
    except trainguard.TrainGuardError as error:
        return [(finding.rule, finding.rows) for finding in error.findings]
    return []


def measure(source: Path, folder: Path) -> dict[str, Any]:
    rows, faulty = kit.rows(8 * STEPS), kit.rows(8 * STEPS)
    faulty[BAD_ROW]["input_ids"][2] = 999
    stopped = stopped_for(build(source, folder / "faulty", faulty))  # It also loads the kernels and their workspaces.
    expected, *plain = train(build(source, folder / "plain", rows))
    guard = trainguard.attach(trainer := build(source, folder / "guarded", rows))
    outcome, *guarded = train(trainer)
    return {
        "device": devices.description(),
        "differences": [name for name in expected if outcome[name] != expected[name]],
        "stopped": stopped,
        "syncs": (plain[0], guarded[0]),
        "peak": (plain[1], guarded[1]),
        "verdict": guard.report.verdict,
        "alarms": kit.loud(guard.report),
        "skipped": {entry.rule: entry.reason for entry in guard.report.skipped},
    }


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TRAINGUARD_REPORT_DIR": str(folder / "report")}
    torch.use_deterministic_algorithms(True, warn_only=True)
    model_dry_run.COPIED_BYTES = 0  # No real model is small enough to be copied to the host for a dry run.
    gc.freeze()
    (folder / f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(measure(source, folder)))
