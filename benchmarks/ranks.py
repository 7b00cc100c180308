"""What the guard adds to the small step on 2 and on 4 CPU ranks, and what its vote costs alone.

    python -m benchmarks.ranks [--ranks 2 4] [--steps 100]

With fewer cores than ranks, the figures measure the scheduler.
"""

import argparse
import logging
import os
import subprocess
import sys
import time

import numpy as np
import torch.distributed as dist

from benchmarks.small_step import WARM_UP_STEPS, added, make_trainer, step_times
from trainguard import TrainGuardCallback
from trainguard.distributed.group import Ranks

VOTES = 500


def vote_seconds() -> float:
    ranks, seconds = Ranks(), []
    for _ in range(VOTES):
        started = time.perf_counter()
        ranks.vote([0, 0])
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def measure(steps: int) -> None:
    """On each rank. The two trainers take steps in turn, in the same order on all ranks."""
    logging.getLogger("trainguard").setLevel(logging.WARNING)
    callback = TrainGuardCallback()
    trainers = [make_trainer(WARM_UP_STEPS + steps, callbacks) for callbacks in ([], [callback])]
    plain, guarded = step_times(trainers)
    if callback.report.verdict != "pass":
        sys.exit(f"the guarded run's verdict is {callback.report.verdict}, so its time says nothing")
    vote = vote_seconds()
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks on {os.cpu_count()} cores: step {np.median(plain) * 1e3:.1f} ms, "
            f"guard {added(plain, guarded)}, bare vote {vote * 1e3:.2f} ms"
        )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--steps", type=int, default=100, help="timed steps of each trainer")
    options = parser.parse_args()
    if min(options.ranks) < 2 or options.steps < 2:
        parser.error("--ranks and --steps must be at least 2")
    if "RANK" in os.environ:
        measure(options.steps)
        return
    for ranks in options.ranks:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}", "-m", "benchmarks.ranks", f"--steps={options.steps}"]
        if code := subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode:
            sys.exit(code)


if __name__ == "__main__":
    main()
