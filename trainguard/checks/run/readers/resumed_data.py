"""Tells how the training data of a resumed run differs from the saved run's."""

import re
from typing import NamedTuple

from trainguard.records.diff import diff, not_compared
from trainguard.records.diff.rows import row_change
from trainguard.records.record import Record
from trainguard.records.sections import DataInfo, Split

SMALL_SHARE = 0.02
_OF_ROWS = ("inputs", "targets", "content", "encoding", "labels")
_SIDES = {"A": "the saved run", "B": "this run"}


class DataChange(NamedTuple):
    texts: tuple[str, ...]
    is_small: bool


def data_change(saved: Record, now: Record, *, order_matters: bool) -> DataChange | None:
    """None if the rows cannot be compared, and their number is unknown or the same."""
    splits = [record.data.splits.get("train") if record.data else None for record in (saved, now)]
    a, b = (Record(now.time, data=DataInfo({"train": split} if split else {})) for split in splits)
    changes = []
    for each in diff(a, b, sections=("data", "tokens")):
        part, note = each.name.removeprefix("train "), re.sub(r"\b[AB]\b", lambda side: _SIDES[side[0]], each.note)
        if part == "rows":
            changes.append(f"it has {each.b:,} rows instead of {each.a:,}")
        elif part in _OF_ROWS or (part == "order" and order_matters):
            changes.append(note)
    old, new = splits
    if old is None or new is None or (not changes and "train rows" in not_compared(a, b)):
        return None
    return DataChange(tuple(changes), _is_small(old, new))


def _is_small(old: Split, new: Split) -> bool:
    """Whether only a few rows were repaired or removed. After a removal, samples by index are of other rows."""
    rows = max(old.rows or 1, new.rows or 1)
    shares = [abs((old.rows or 0) - (new.rows or 0)) / rows]
    for kind in (old.hashes.keys() & new.hashes.keys()) - {"divided"}:  # `raw` has the same text.
        a, b = old.hashes[kind], new.hashes[kind]
        if (old.rows == new.rows or (a.is_whole and b.is_whole)) and (change := row_change(a, b)):
            shares.append(change.share)
    return max(shares) <= max(SMALL_SHARE, 1 / rows)
