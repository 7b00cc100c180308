"""What each tool adds to the small step."""

import contextlib

import numpy as np

from benchmarks.compare.tables import table
from benchmarks.compare.tools import PLAIN, TOOLS
from benchmarks.small_step import WARM_UP_STEPS, added, make_trainer, step_times


def render(steps: int) -> str:
    """All tools take turns with two plain Trainers, whose difference shows the noise."""
    tools = [name for name, tool in TOOLS.items() if tool.present]
    trainers = [make_trainer(steps + WARM_UP_STEPS) for _ in range(len(tools) + 1)]
    for name, trainer in zip(tools, trainers, strict=False):
        TOOLS[name].attach(trainer)
    with contextlib.redirect_stdout(None):
        *times, control = step_times(trainers)
    seconds = dict(zip(tools, times, strict=True))
    base = (seconds[PLAIN] + control) / 2
    rows = [[name, added(base, seconds[name]) if name in seconds else "absent"] for name in TOOLS if name != PLAIN]
    rows.append(["a second plain Trainer (noise)", added(seconds[PLAIN], control)])
    return table(["Tool", f"Added to a step of {np.median(base) * 1e3:.1f} ms ({steps} paired steps)"], rows)
