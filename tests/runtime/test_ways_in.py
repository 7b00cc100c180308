"""Each entry point leaves a healthy run unchanged, and a killed run has a correct report. Uses subprocesses."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.distributed.launch import ENVIRONMENT
from trainguard.core.catalogue import catalogue

SCRIPT = str(Path(__file__).with_name("ways_in.py"))
RUN = ("-m", "trainguard", "run")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
STARTS = {
    "python": (),
    "run": RUN,
    "run python": (*RUN, sys.executable),
    "torchrun": TORCHRUN,
    "run torchrun": (*RUN, sys.executable, *TORCHRUN),
    "torchrun run": (*TORCHRUN, *RUN),
}


@cache
def outcome(job, start, way, *killed_by):
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    command = [sys.executable, *STARTS[start], SCRIPT, job, way, "out", *killed_by]
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    return SimpleNamespace(
        status=done.returncode,
        said=done.stdout + done.stderr,
        digests=sorted(re.findall(r"digest (\w+)", done.stdout)),
        names=sorted(str(path.relative_to(folder)) for path in folder.glob("out/**/*")),
        reports=[json.loads(path.read_text()) for path in folder.glob(".trainguard/*/report.json")],
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("job", "start", "way"),
    [
        ("trainer", "run", "none"),
        ("plain", "python", "LoopGuard"),
        slow("trainer", "python", "callback"),
        slow("trainer", "python", "check"),
        slow("trainer", "python", "drop-in"),
        slow("trainer", "python", "collator"),
        slow("trainer", "run python", "none"),
        slow("trainer", "run torchrun", "none"),
        slow("trainer", "torchrun run", "none"),
        slow("accelerate", "run", "none"),
        slow("accelerate", "run torchrun", "none"),
        slow("accelerate", "python", "LoopGuard"),
        slow("plain", "python", "collator"),
        slow("plain", "run", "LoopGuard"),
    ],
)
def test_weights_random_streams_and_output_folder_are_those_of_the_unguarded_run(job, start, way):
    ranks = 2 if "torchrun" in start else 1
    plain, guarded = outcome(job, "torchrun" if ranks == 2 else "python", "none"), outcome(job, start, way)
    assert (plain.status, guarded.status, len(plain.digests)) == (0, 0, ranks), plain.said + guarded.said
    assert (guarded.digests, guarded.names) == (plain.digests, plain.names)
    if way != "collator":
        assert [report["verdict"] for report in guarded.reports] == ["pass"]
        assert [guarded.said.count(line) for line in ("trainguard is watching", "; report in .trainguard/")] == [1, 1]


@pytest.mark.parametrize(
    ("job", "start", "way", "name"),
    [
        ("trainer", "run", "none", "SIGTERM"),
        slow("trainer", "python", "callback", "SIGKILL"),
        slow("accelerate", "run python", "none", "SIGTERM"),
        slow("plain", "python", "LoopGuard", "SIGKILL"),
    ],
)
def test_a_killed_run_dies_as_it_would_and_leaves_a_true_report(job, start, way, name):
    killed = outcome(job, start, way, name)
    assert killed.status == -getattr(signal, name) and f"handler {signal.SIG_DFL}" in killed.said
    assert killed.names == [each for each in outcome(job, "python", "none").names if "checkpoint-4" not in each]
    (report,) = killed.reports
    assert (report["verdict"], report["coverage"]["batches"]) == ("incomplete", 3)
    assert "was killed" in report["incomplete_reasons"][0]
    listed = {*report["checked"], *(entry["rule"] for entry in report["skipped"] + report["not_applicable"])}
    assert listed >= catalogue().keys()
