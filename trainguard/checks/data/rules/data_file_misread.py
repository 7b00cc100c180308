"""The run's loader reads a data file as something else than was meant.

Why: nothing is raised at loading. The run trains on the wrong text, or on its own test set, or dies at the first row
that became None.

Example:
    text;topic
    Hello there;greeting      # one column, named "text;topic"

Fix:
    text,topic
    Hello there,greeting

Quiet for: byte-order marks in CSV and JSON, Windows line ends, blank lines, JSON arrays, quoted commas and line
breaks, gaps in columns that the run does not use, and the shards of one split. It is a warning where the run still
gets usable rows.

Reports: https://github.com/huggingface/datasets/issues/4467
"""

import re
from pathlib import PurePath

from trainguard.checks.data.facts import Misread, SplitFiles
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", commands=("check",))

TRAINING = frozenset({"train", "training"})
HELD_OUT = frozenset({"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"})


def judge(fact: Misread, setup: Setup) -> Findings:
    problem = fact.problem
    yield RULE.finding(
        "error" if problem.fatal else "warning", problem.cause, fix=problem.fix, location=problem.location
    )


def judge_merge(fact: SplitFiles, setup: Setup) -> Findings:
    words = {path: set(re.findall("[a-z]+", "/".join(PurePath(path).parts[-2:]).lower())) for path in fact.paths}
    shared = set.intersection(*words.values()) if words else set()  # The dataset's own name marks no split.
    training = [path for path in words if (words[path] - shared) & TRAINING]
    held_out = [path for path in words if (words[path] - shared) & HELD_OUT and path not in training]
    if training and held_out:
        yield RULE.warning(
            f"training and held-out files are merged: {training[0]} and {held_out[0]} are both loaded "
            f"into the {fact.split} split",
            fix="name each split's files by themselves; a list or a wildcard makes one split of all that it matches",
            location=held_out[0],
        )
