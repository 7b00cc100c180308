"""The run is not what was launched.

Why: each of these starts without complaint.
- The launcher started several processes, and each trains alone (an error; a warning if only the environment's
  `WORLD_SIZE` and `RANK` say so), or they have joined, but the model was never prepared and its copies differ.
- FSDP or DeepSpeed was asked for, and every process holds the whole model.
- The ranks have different numbers of steps to go, so some would wait for ever (an error).
- The ranks differ in batch size, accumulation, learning rate, precision, a loop's length or trainguard's settings. If
  they differ in `on_error`, all of them raise.
- trainguard is on for only some ranks. Each of those checks its own batches, and the verdict is `incomplete`.

Example:
    WORLD_SIZE=2 RANK=1 python train.py   # no LOCAL_RANK, so accelerate runs alone: two runs in one folder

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
        join = "start with torchrun or accelerate launch and keep its LOCAL_RANK; on CPUs, set use_cpu=True"
        if setup.plain_loop:
            join = "call torch.distributed.init_process_group(), and wrap the model in DistributedDataParallel"
        yield RULE.finding(
            "error" if launch.by_launcher else "warning",
            f"{launch.launched} processes were launched, but this one has not joined the others: each trains its own "
            "copy of the model on all the data",
            fix=f"{join}; for separate runs, unset WORLD_SIZE",
            location="WORLD_SIZE",
            evidence={"launched": launch.launched, "joined": launch.joined},
        )
    elif launch.unmet_sharding:
        yield RULE.warning(
            f"{launch.unmet_sharding} was asked for and is not in effect: the run is {launch.strategy} with "
            f"{launch.joined} process{'es' if launch.joined > 1 else ''}, and nothing is sharded",
            fix=f"start it with a launcher on devices that {launch.unmet_sharding} supports, or drop the setting",
            location=launch.unmet_sharding,
            evidence={"asked": launch.unmet_sharding, "strategy": launch.strategy},
        )


def judge_guards(unguarded: UnguardedRanks, setup: Setup) -> Findings:
    yield RULE.warning(
        f"trainguard is on for only some ranks: rank {unguarded.rank} has it, but not all {unguarded.size} do, so the "
        "others' batches are not checked and the ranks are not compared",
        fix="add the guard on every rank, not under a test of the rank, and give all nodes the same TRAINGUARD",
        location="trainguard",
        evidence={"ranks": unguarded.size},
    )


def judge_setting(mismatch: ConfigMismatch, setup: Setup) -> Findings:
    groups = list(mismatch.ranks_by_value.items())
    values = "; ".join(f"{value} on {listed(ranks)}" for value, ranks in groups[:_SHOWN_VALUES])
    hangs = mismatch.name == "steps to go"
    yield RULE.finding(
        "error" if hangs else "warning",
        f"the ranks differ in {mismatch.name}: {values}" + (". Some would wait for others that have ended" * hangs),
        fix="start every rank with the same arguments, data, checkpoint and pyproject.toml",
        location=mismatch.name,
        ranks=sorted(rank for _, ranks in groups for rank in ranks),
        evidence={"ranks_by_value": {str(value): list(ranks) for value, ranks in groups}},
    )


def judge_copies(unjoined: UnjoinedDrift, setup: Setup) -> Findings:
    drift, wrap = unjoined.drift, "DistributedDataParallel" if setup.plain_loop else "accelerator.prepare"
    yield RULE.warning(
        f"the ranks train independent copies: the model is neither wrapped in DDP nor sharded, and "
        f"{len(drift.names):,} of its {drift.compared:,} parameters differ between them, {drift.names[0]} first",
        fix=f"model = {wrap}(model), and call the model that it returns",
        location=drift.names[0],
        ranks=sorted(rank for group in drift.groups for rank in group),
        evidence={"differing": len(drift.names), "compared": drift.compared},
    )
