"""Run on each of two ranks: `grpo_ranks.py FOLDER`. A group of four completions is spread over both."""

import json
import os
import sys
from pathlib import Path

import trainguard
from tests import kit
from tests.checks.rewards import runs

RANK = int(os.environ["RANK"])


def build(folder, reward, **parts):
    options = {"per_device_train_batch_size": 2, "ddp_find_unused_parameters": False, "shuffle_dataset": False}
    return runs.grpo(folder, [reward], **options, **parts)


def by_rank(completions, **_):
    """No rank alone sees two rewards that differ."""
    return [float(RANK)] * len(completions)


def fails_on_one(completions, **_):
    return [1 / (1 - RANK)] * len(completions)


if __name__ == "__main__":
    folder, seen = Path(sys.argv[1]), {}
    seen["pooled"] = "reward-constant" in kit.assert_unchanged(lambda: build(folder, by_rank)).checked
    report = kit.train(build(folder, runs.zero))
    seen["constant"] = [(each.rule, each.step) for each in report.findings if each.severity == "warning"]
    (folder / f"rank{RANK}.json").write_text(json.dumps(seen))
    trainguard.attach(built := build(folder, fails_on_one))
    built.train()
