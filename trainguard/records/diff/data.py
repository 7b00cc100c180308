"""Compares the datasets, and tells other rows from the same rows that are encoded in another way."""

import re

from trainguard.core.differences import Difference, Section
from trainguard.records.diff.rows import RowChange, are_comparable, row_change
from trainguard.records.diff.settings import LIBRARIES, SEEDS
from trainguard.records.diff.tokens import MASKING, TEMPLATE, encoding_cause
from trainguard.records.diff.values import Found, changed_values
from trainguard.records.record import Record
from trainguard.records.sections import DataInfo, Lengths, Split

BATCHES = "batches"
"""The name of a difference that random masking or augmentation may explain, once anything else has changed."""
_DRAWING = ("per_device_train_batch_size", "dataloader_num_workers", "world size")
_KINDS = ("raw", "encoded", "batches")
"""From the one on which the least else has an effect."""
_NEARLY_ALL = 0.9
_SHARE_BY_CHANCE = 0.15
"""How far the share of trained tokens may be apart in batches of other rows."""
_LABELS_COLUMN = re.compile(r"labels|completion_mask|assistant_masks")
_PLACE_COLUMN = re.compile(r"path|file|url", re.I)


def compare(a: Record, b: Record, found: Found) -> None:
    if not (a.data and b.data and a.data.splits and b.data.splits):
        return
    old, new = a.data.splits, b.data.splits
    is_resplit = _all_rows(a.data) == _all_rows(b.data)
    for name in sorted(old | new, key=lambda name: name != "train"):
        if name in old and name in new:
            is_cut = _is_truncated(a, old[name]) or _is_truncated(b, new[name])
            _compare_split(name, old[name], new[name], found, is_resplit=is_resplit, is_cut=is_cut)
        elif (old.get(name) or new[name]).rows is not None:
            before, now = (splits[name].rows if name in splits else None for splits in (old, new))
            after = found.cause("eval_strategy")
            found.add("data", f"{name} rows", before, now, "only one run has this split", after=after)


def not_compared(a: Record, b: Record) -> dict[str, list[str]]:
    old, new = (record.data.splits if record.data else {} for record in (a, b))
    return {
        f"{name} rows": [side for side, splits in (("A", old), ("B", new)) if not splits[name].hashes]
        for name in old
        if name in new and not _kinds(old[name], new[name])
    }


def sample_note(a: Record, b: Record) -> str:
    """Empty unless only a sample of the training rows was compared."""
    old, new = (record.data.splits.get("train") if record.data else None for record in (a, b))
    if not (old and new and (kinds := _kinds(old, new))):
        return ""
    one, other = old.hashes[kinds[0]], new.hashes[kinds[0]]
    count = len(set(one.numbers) & set(other.numbers))
    if (one.is_whole and other.is_whole) or count == old.rows == new.rows:
        return ""
    return f"the training data was compared on a sample of {count:,} rows; others may differ"


def _is_truncated(record: Record, split: Split) -> bool:
    """A trainer may drop the rows whose answer is cut off."""
    return bool(record.run and split.lengths and split.lengths.longest == record.run.arguments.get("max_length"))


def _kinds(old: Split, new: Split) -> list[str]:
    shared = (kind for kind in _KINDS if kind in old.hashes and kind in new.hashes)
    return [kind for kind in shared if are_comparable(old.hashes[kind], new.hashes[kind])]


def _compare_split(name: str, old: Split, new: Split, found: Found, *, is_resplit: bool, is_cut: bool) -> None:
    kinds, first, encoding = _kinds(old, new), len(found), encoding_cause(found)
    changes = ((kind, change) for kind in kinds if (change := row_change(old.hashes[kind], new.hashes[kind])))
    kind, change = next(changes, ("", None))
    if kind == "encoded" and change and change.part in ("inputs", "content") and _differ_only_in_labels(old, new):
        change = RowChange("targets", "the input ids are the same, but the labels differ", change.share)
    if moved := change and (kind == kinds[0] or change.is_mismatch) and _moved_targets(old, new, change):
        digests = (old.hashes[kind].pairs_fingerprint, new.hashes[kind].pairs_fingerprint)
        found.append(Difference("data", f"{name} targets", *digests, moved.note, is_digest=True))
        if old.rows is not None and new.rows is not None:
            found.add("data", f"{name} rows", old.rows, new.rows, after=f"{name} targets")
    elif old.rows is not None and new.rows is not None and old.rows != new.rows:
        is_told = change is not None and old.hashes[kind].is_whole and new.hashes[kind].is_whole
        note = change.note.removeprefix("rows: ") if change and is_told else ""
        after = encoding_cause(found, collated=False) if is_cut or "raw" not in kinds else None
        found.add("data", f"{name} rows", old.rows, new.rows, note, after=after)
    elif change is not None:
        one, other = old.hashes[kind], new.hashes[kind]
        section: Section = "data"
        part, note = str(change.part), change.note
        if kind != kinds[0]:
            section = "tokens"
            part = BATCHES if kind == "batches" else "labels" if change.part == "targets" else "encoding"
            note = f"the rows are the same, but {change.share:.0%} are {'collated' if kind == 'batches' else 'encoded'}"
            note += " with other labels" if change.part == "targets" else " differently"
        is_reordered = is_resplit or not (one.is_whole and other.is_whole)
        after = _cause(kind, change, found, is_reordered=is_reordered)
        if section == "data" or not after:
            digests = (one.pairs_fingerprint, other.pairs_fingerprint)
            after = after or (found.cause(*LIBRARIES) if section == "tokens" else None)
            found.append(Difference(section, f"{name} {part}", *digests, note, after, is_digest=True))
    elif not encoding and not found.cause(*SEEDS):
        for column, before, now in changed_values(old.columns, new.columns):
            if not _PLACE_COLUMN.search(column):
                note = "it has other values"
                found.append(Difference("data", f"{name} column {column}", before, now, note, is_digest=True))
    _compare_figures(name, old, new, found, found.cause(*(each.name for each in found[first:])) or encoding)


def _differ_only_in_labels(old: Split, new: Split) -> bool:
    """A row is divided into input and target at its first label, so another loss mask changes both hashes."""
    changed = {name for name in old.columns | new.columns if old.columns.get(name) != new.columns.get(name)}
    return "input_ids" in old.columns and bool(changed) and all(map(_LABELS_COLUMN.fullmatch, changed))


def _moved_targets(old: Split, new: Split, change: RowChange) -> RowChange | None:
    """In one column of text, the targets show only where it could be divided, as text or as tokens."""
    if change.part == "inputs":
        shared = (kind for kind in ("divided", "encoded") if kind in old.hashes and kind in new.hashes)
        changes = (row_change(old.hashes[kind], new.hashes[kind]) for kind in shared)
        return next((each for each in changes if each and each.is_mismatch), None)
    return change if change.is_mismatch else None


def _cause(kind: str, change: RowChange, found: Found, *, is_reordered: bool) -> str | None:
    """`is_reordered` says that shuffling or splitting with another seed could give these rows."""
    is_drawn = kind == "batches" or change.part == "order" or (change.part == "content" and is_reordered)
    if is_drawn and (seed := found.cause(*SEEDS, "shuffle_dataset")):
        return seed
    if kind == "batches" and (drawing := found.cause(*_DRAWING)):
        return drawing
    if kind == "raw":  # A script may have applied the template to a column of text.
        return found.cause(TEMPLATE, "label names") if change.share >= _NEARLY_ALL else None
    return encoding_cause(found, collated=kind == "batches")


def _compare_figures(name: str, old: Split, new: Split, found: Found, after: str | None) -> None:
    if after in SEEDS:
        return
    is_sample = old.from_batches or new.from_batches
    is_alike = old.from_batches == new.from_batches and old.sampled == new.sampled
    if after or (is_alike and not is_sample and not found.cause(*SEEDS)):
        if old.lengths and new.lengths:
            found.add("data", f"{name} lengths", _lengths_text(old.lengths), _lengths_text(new.lengths), after=after)
        if old.label_counts and new.label_counts and not is_sample:
            note = "in a sample" * any(each.sampled != each.rows for each in (old, new))
            found.add("data", f"{name} label counts", old.label_counts, new.label_counts, note, after=after)
    if old.trained_share is not None and new.trained_share is not None:
        shares = round(old.trained_share, 3), round(new.trained_share, 3)
        if abs(shares[0] - shares[1]) > (0.01 if after else _SHARE_BY_CHANCE):
            after = found.cause(*MASKING) or after or found.cause(*LIBRARIES)
            found.add("tokens", f"{name} share of tokens in the loss", *shares, after=after)


def _all_rows(data: DataInfo) -> list[tuple[int, int]]:
    chosen = (next((s.hashes[kind] for kind in _KINDS if kind in s.hashes), None) for s in data.splits.values())
    return sorted(pair for each in chosen if each for pair in zip(each.inputs, each.targets, strict=True))


def _lengths_text(lengths: Lengths) -> str:
    return f"median {lengths.median:,}, longest {lengths.longest:,}"
