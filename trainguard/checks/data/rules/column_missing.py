"""The dataset lacks a column that the run needs.

Why: the run fails with a bare KeyError, or its script falls back to the first column and trains on that. The finding
lists the columns that exist, and suggests the closest one.

Example:
    Topic,Text      # the script needs "text"

Fix:
    topic,text

Quiet for: a dataset in any of the formats that the trainer accepts. `run_clm.py` and `run_mlm.py` fall back to the
first column. That passes if it holds the most text in the first 20 rows, and no other column is `text` in a different
case: `sentence,label` passes, while `Topic,Text` and `id,body` do not.

Reports: https://github.com/huggingface/open-r1/issues/454, https://github.com/axolotl-ai-cloud/axolotl/issues/618
"""

from difflib import get_close_matches

from trainguard.checks.data.facts import AbsentColumns
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", commands=("check",), otherwise="no config file was checked")

# Enough to recognize the dataset by, and still one line.
MAX_COLUMNS, MAX_NAME_CHARS = 12, 40


def judge(fact: AbsentColumns, setup: Setup) -> Findings:
    closest = max(fact.wanted, key=lambda names: sum(bool(_nearest(name, fact.present)) for name in names) / len(names))
    absent = [name for name in closest if name not in fact.present]
    unused = tuple(name for name in fact.present if name not in closest)
    renames = [f"{near!r} to {name!r}" for name in absent if (near := _nearest(name, unused))]
    wanted = " or ".join(" with ".join(map(repr, names)) for names in fact.wanted)
    present = some([repr(name[:MAX_NAME_CHARS]) for name in fact.present], MAX_COLUMNS) or "no columns"
    instead = f". The run would train on the first column, {fact.fallback[:MAX_NAME_CHARS]!r}" if fact.fallback else ""
    fix = f"Rename or add columns so that the dataset has {' and '.join(map(repr, absent))}"
    if len(renames) == len(absent):
        fix = f"Rename {' and '.join(renames)} in the dataset"
    yield RULE.error(
        f"Missing column: the run needs {wanted}, and the dataset has {present}{instead}",
        fix=f"{fix}, or set {fact.setting}" if fact.setting else fix,
        location=fact.location,
    )


def _nearest(name: str, present: tuple[str, ...]) -> str | None:
    plain = {column.strip().lower(): column for column in present}
    return next((plain[match] for match in get_close_matches(name.lower(), plain, n=1, cutoff=0.75)), None)
