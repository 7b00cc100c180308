"""Run by torchrun with one restart: `restart_ranks.py FOLDER LATE_RANK`. The first attempt fails in a forward pass."""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
from transformers import TrainerCallback

from tests import kit
from trainguard.distributed import group

FOLDER, LATE = Path(sys.argv[1]), int(sys.argv[2])
ATTEMPT, RANK = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])


def join_run():
    """torch's own gloo group would dial the dead ranks' addresses, so it gets keys of its own. The guard does not."""
    store = next(dist.rendezvous("env://"))[0]
    dist.init_process_group("gloo", store=dist.PrefixStore(f"attempt{ATTEMPT}", store), rank=RANK, world_size=2)
    dist.distributed_c10d._get_default_store = lambda: store
    return store.add(f"attempts of {RANK}", 1) == 2


class Pace(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        time.sleep(0.5 * (RANK == LATE))  # Meanwhile the other rank finds only what the first attempt left.

    def on_step_end(self, args, state, control, model, **kwargs):
        time.sleep(0.1)  # Rank 0 reads posts five times a second.
        if ATTEMPT == 0 and RANK == 1:
            model.mixer.merge = "view"


if __name__ == "__main__":
    same_store = join_run()
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(ATTEMPT * RANK)  # Each node counts only its own failures.
    group.ARRIVAL_TIMEOUT_SECONDS = 120
    args = {"max_steps": 8, "ddp_find_unused_parameters": False}
    report = kit.train(kit.trainer(FOLDER, kit.PlainLM(), kit.rows(64), args=args, callbacks=[Pace()]))
    lost = [entry.rule for entry in report.skipped if "rank" in entry.reason]
    seen = {"same store": same_store, "verdict": report.verdict, "batches": report.coverage.batches, "skipped": lost}
    (FOLDER / f"rank{RANK}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
