"""The data lacks a column that the run needs.

Why: the run dies with a bare KeyError, or its script falls back to the first column and trains on that.

Example:
    Topic,Text      # "text" is wanted

Fix:
    topic,text

Quiet for: data that has any one of the forms that the trainer accepts, and for text in the first column under any
name where the script falls back to that column.

Reports: https://github.com/huggingface/open-r1/issues/454, https://github.com/axolotl-ai-cloud/axolotl/issues/618
"""

from difflib import get_close_matches

from trainguard.checks.data.facts import AbsentColumns
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", commands=("check",))

# Enough to recognise the dataset by, and still one line.
MAX_COLUMNS, NAME_CHARS = 12, 40


def judge(fact: AbsentColumns, setup: Setup) -> Findings:
    closest = max(fact.wanted, key=lambda names: sum(bool(_nearest(name, fact.present)) for name in names) / len(names))
    absent = [name for name in closest if name not in fact.present]
    spare = tuple(name for name in fact.present if name not in closest)
    renames = [f"{near!r} to {name!r}" for name in absent if (near := _nearest(name, spare))]
    wanted = " or ".join(" with ".join(map(repr, names)) for names in fact.wanted)
    present = some([repr(name[:NAME_CHARS]) for name in fact.present], MAX_COLUMNS) or "no columns"
    instead = f"; the run would take the first column, {fact.fallback[:NAME_CHARS]!r}" if fact.fallback else ""
    fix = f"rename or add columns so that the data has {' and '.join(map(repr, absent))}"
    if len(renames) == len(absent):
        fix = f"rename {' and '.join(renames)} in the data"
    yield RULE.error(
        f"the column {wanted} is wanted, and the data has {present}{instead}",
        fix=f"{fix}, or set {fact.setting}" if fact.setting else fix,
        location=fact.location,
    )


def _nearest(name: str, present: tuple[str, ...]) -> str | None:
    plain = {column.strip().lower(): column for column in present}
    return next((plain[match] for match in get_close_matches(name.lower(), plain, n=1, cutoff=0.75)), None)
