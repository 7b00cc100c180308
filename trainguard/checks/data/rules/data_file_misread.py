"""The run's loader reads a data file without an exception, but not as intended.

Why: the run trains on the wrong text or on its test set, or fails at the first row that became None. These are errors:
- Any format: None in a needed column, a `text` column without strings, messages saved as one string, or UTF-16 without
  a byte-order mark.
- CSV: another separator than a comma, a `sep=` line, a title or no header, rows of bare commas, `N/A`, `null` or the
  like as a whole value, an extra field that shifts the columns, a stray quote that joins rows, or a NUL in a value.
- JSON: a number, list or object among strings, a key that is absent or spelled differently in some rows, or rows that
  are wrapped in an object.

These are warnings, because the run still gets usable rows: training and test files in one split, judged by their names;
None in some rows of a summarization job; a CSV row with too few fields, a repeated header, two columns of one name or
dropped quotes; and a byte-order mark in a text file. Of a streaming dataset, the first 1,000 rows are examined.

Example:
    text;topic
    Hello there;greeting      # one column, named "text;topic"

Fix:
    text,topic
    Hello there,greeting

Quiet for: byte-order marks in CSV and JSON, Windows line endings, blank lines, JSON arrays, quoted commas and line
breaks, missing values in columns that the run does not use, and the shards of one split. Text that was garbled before
it was saved as UTF-8 is not detected.

Reports: https://github.com/huggingface/datasets/issues/4467
"""

import re
from pathlib import PurePath

from trainguard.checks.data.facts import Misread, SplitFiles
from trainguard.checks.data.rules._files import fix_of
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", commands=("check",), otherwise="no config file was checked")

TRAINING_WORDS = frozenset({"train", "training"})
HELD_OUT_WORDS = frozenset({"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"})


def judge(fact: Misread, setup: Setup) -> Findings:
    problem = fact.problem
    message = f"The data is not read as intended: {problem.cause}"
    yield RULE.finding("error" if problem.fatal else "warning", message, fix=fix_of(problem), location=problem.location)


def judge_merge(fact: SplitFiles, setup: Setup) -> Findings:
    words = {path: set(re.findall("[a-z]+", "/".join(PurePath(path).parts[-2:]).lower())) for path in fact.paths}
    shared = set.intersection(*words.values()) if words else set()  # A word in every path does not name a split.
    training = [path for path in words if (words[path] - shared) & TRAINING_WORDS]
    held_out = [path for path in words if (words[path] - shared) & HELD_OUT_WORDS and path not in training]
    if training and held_out:
        yield RULE.warning(
            f"Training and held-out files are merged: {training[0]} and {held_out[0]} are both loaded "
            f"into the {fact.split} split",
            fix="Name each split's files separately in data_files; a list or a wildcard makes one split of them all",
            location=held_out[0],
        )
