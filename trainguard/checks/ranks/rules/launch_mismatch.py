"""The distributed setup that is in effect differs from the one that was launched.

Why: each of these starts without an error message.
- The launcher started several processes, and each trains alone. This is an error, or a warning if only the
  environment's `WORLD_SIZE` and `RANK` indicate several processes.
- The processes have joined, but the model was never wrapped or prepared, and its copies differ.
- FSDP or DeepSpeed was requested, and every process holds the whole model.
- The ranks have different numbers of remaining steps, so some would wait forever. This is an error.
- The ranks differ in batch size, gradient accumulation, learning rate, precision, a loop's length or trainguard's
  settings. If any has `on_error="raise"`, all of them raise.
- trainguard is on for only some ranks. After waiting 10 seconds for the others, each of those checks only its batches,
  and the verdict is `incomplete`.

Example:
    WORLD_SIZE=2 RANK=1 python train.py   # no LOCAL_RANK, so Accelerate runs alone: two runs in one folder

Fix:
    Start every rank with the same arguments, files and environment, and check `accelerator.num_processes`.

Quiet for: ranks with different seeds or paths, and unwrapped models whose gradients you average yourself.
"""

from trainguard.checks.ranks.facts import ConfigMismatch, Launch, UnguardedRanks, UnjoinedDrift
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import listed

RULE = Rule(__name__, __doc__, "error", "warning")

_SHOWN_VALUES = 4


def judge_launch(launch: Launch, setup: Setup) -> Findings:
    if launch.launched > 1 and launch.joined == 1:
        join = "Start the script with torchrun or accelerate launch, and keep LOCAL_RANK set; on CPUs, set use_cpu=True"
        if setup.plain_loop:
            join = "Call torch.distributed.init_process_group(), and wrap the model in DistributedDataParallel"
        yield RULE.finding(
            "error" if launch.by_launcher else "warning",
            f"Training is not distributed: {launch.launched} processes were launched, but this one has not joined the "
            "others, so each trains a separate copy of the model on all the data",
            fix=f"{join}; for separate runs, unset WORLD_SIZE",
            location="WORLD_SIZE",
            evidence={"launched": launch.launched, "joined": launch.joined},
        )
    elif launch.unmet_sharding:
        yield RULE.warning(
            f"{launch.unmet_sharding} was requested but is not in effect: the distributed type is {launch.strategy} "
            f"with {launch.joined} process{'es' if launch.joined > 1 else ''}, and nothing is sharded",
            fix=f"Use torchrun or accelerate launch on devices that {launch.unmet_sharding} supports, or turn it off",
            location=launch.unmet_sharding,
            evidence={"asked": launch.unmet_sharding, "strategy": launch.strategy},
        )


def judge_guards(unguarded: UnguardedRanks, setup: Setup) -> Findings:
    yield RULE.warning(
        f"trainguard is on for only some ranks: rank {unguarded.rank} has it, but not all {unguarded.size} do, so the "
        "others' batches are not checked and the ranks are not compared",
        fix="Enable trainguard on every rank, outside any `if rank == 0`. If you set the TRAINGUARD environment "
        "variable, use the same value on all nodes",
        location="trainguard",
        evidence={"ranks": unguarded.size},
    )


def judge_setting(mismatch: ConfigMismatch, setup: Setup) -> Findings:
    groups = list(mismatch.ranks_by_value.items())
    values = "; ".join(f"{value} on {listed(ranks)}" for value, ranks in groups[:_SHOWN_VALUES])
    hangs = mismatch.name == "remaining steps"
    setting = "the number of remaining steps" if hangs else mismatch.name
    yield RULE.finding(
        "error" if hangs else "warning",
        f"The ranks differ in {setting}: {values}" + (". Some would wait forever for ranks that have finished" * hangs),
        fix="Start every rank with the same arguments, data, checkpoint and pyproject.toml",
        location=mismatch.name,
        ranks=sorted(rank for _, ranks in groups for rank in ranks),
        evidence={"ranks_by_value": {str(value): list(ranks) for value, ranks in groups}},
    )


def judge_copies(unjoined: UnjoinedDrift, setup: Setup) -> Findings:
    drift, wrap = unjoined.drift, "DistributedDataParallel" if setup.plain_loop else "accelerator.prepare"
    yield RULE.warning(
        f"The ranks train independent copies: the model is neither wrapped in DDP nor sharded, and "
        f"{len(drift.names):,} of its {drift.compared:,} parameters differ between ranks, such as {drift.names[0]}",
        fix=f"Write model = {wrap}(model), and call the model that it returns",
        location=drift.names[0],
        ranks=sorted(rank for group in drift.groups for rank in group),
        evidence={"differing": len(drift.names), "compared": drift.compared},
    )
