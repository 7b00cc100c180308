"""The section `data`: the size of each split, and what a sample of its rows holds."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np

from trainguard.compat.torch_.loader import base_loader
from trainguard.core.facts.batch import IGNORE, is_ids_key, is_labels_key
from trainguard.core.facts.setup import ModelFacts
from trainguard.inspection.setup import TrainingObjects
from trainguard.records.answers import trained_tokens
from trainguard.records.examples import first_rows
from trainguard.records.row_hashes import Row, digest, divided_pairs, encoded_pairs, raw_pair, without_padding
from trainguard.records.sample import RowSample
from trainguard.records.sections import Example, Lengths, RowHashes, Split
from trainguard.records.stored_rows import stored_rows

MAX_SPLITS, MAX_LABELS, MAX_COLUMNS, MAX_NAME = 8, 1000, 64, 200


def datasets_of(run: TrainingObjects) -> dict[str, Any]:
    if (trainer := run.trainer) is None:
        found = {name: getattr(base_loader(loader), "dataset", None) for name, loader in run.loaders.items()}
    elif isinstance(sets := trainer.eval_dataset, dict):
        found = {"train": trainer.train_dataset} | {f"eval_{name}": each for name, each in sets.items()}
    else:
        found = {"train": trainer.train_dataset, "eval": sets}
    return dict([(name[:MAX_NAME], each) for name, each in found.items() if each is not None][:MAX_SPLITS])


def describe_dataset(dataset: Any, facts: ModelFacts, markup: Collection[int]) -> Split:
    """All that can be read before the first batch."""
    if (stored := stored_rows(dataset)) is None:
        return Split()
    split, rows = Split(stored.count), [without_padding(row) for row in stored.rows]
    if not rows:
        return split
    raw = [pair for row in rows if (pair := raw_pair(row)) is not None]
    kinds = {"raw": raw, "encoded": encoded_pairs(rows, causal=facts.causal, markup=markup, separates=True)}
    if facts.causal and raw and not any(target for _, target in raw):
        kinds["divided"] = divided_pairs(rows)
    for kind, pairs in kinds.items():
        if pairs and len(pairs) == len(rows):
            split.hashes[kind] = _hashes(stored.numbers, pairs, is_whole=len(rows) == stored.count)
    for name in list(rows[0])[:MAX_COLUMNS]:
        split.columns[name[:MAX_NAME]] = f"{sum(digest(row.get(name)) for row in rows) % (1 << 48):012x}"
    split.label_counts = _label_counts(rows, facts)
    return _with_figures(split, rows, facts)


def with_batches(split: Split, sample: RowSample, facts: ModelFacts, markup: Collection[int]) -> Split:
    """Adds the hashes of the rows as the model got them, and the figures that the dataset did not give."""
    if not (numbered := sample.numbered):
        return split
    rows = [_as_row(example) for _, example in numbered]
    if pairs := encoded_pairs(rows, causal=facts.causal, markup=markup):
        split = replace(split, hashes=split.hashes | {"batches": _hashes([number for number, _ in numbered], pairs)})
    if split.lengths is None and (measured := _with_figures(split, rows, facts)).lengths is not None:
        split = replace(measured, from_batches=True)
    if not split.label_counts and (counts := _label_counts(rows, facts)):
        split = replace(split, label_counts=counts, sampled=split.sampled or len(rows), from_batches=True)
    return split


def are_rows_of(split: Split, sample: RowSample, facts: ModelFacts, markup: Collection[int]) -> bool:
    """Whether the sample is known to be from this split: its rows have the split's hashes at the same indices."""
    if (own := with_batches(Split(), sample, facts, markup).hashes.get("batches")) is None:
        return False
    rows = dict(zip(own.numbers, zip(own.inputs, own.targets, strict=True), strict=True))
    for known in split.hashes.values():
        triples = zip(known.numbers, known.inputs, known.targets, strict=True)
        matches = [rows[number] == (*pair,) for number, *pair in triples if number in rows]
        if matches and all(matches):
            return True
    return False


def _as_row(example: Example) -> Row:
    rejected = {f"rejected_{key}": values for key, values in first_rows(example.rejected or {}).items()}
    return first_rows(example.columns) | rejected


def _hashes(numbers: list[int], pairs: Sequence[tuple[int, int]], *, is_whole: bool = False) -> RowHashes:
    return RowHashes(numbers, [pair[0] for pair in pairs], [pair[1] for pair in pairs], is_whole)


def _with_figures(split: Split, rows: Sequence[Row], facts: ModelFacts) -> Split:
    arrays = [{key: value for key, value in row.items() if isinstance(value, np.ndarray)} for row in rows]
    split = replace(split, sampled=len(rows))
    if sizes := [size for row in arrays if (size := _length(row)) is not None]:
        split.lengths = Lengths(min(sizes), median_low(sizes), sum(sizes) / len(sizes), max(sizes))
    by_token = not (facts.encoder_decoder or facts.problem_type is not None)
    marks = [each for row in arrays if by_token and "input_ids" in row and (each := trained_tokens(row)) is not None]
    if tokens := sum(each.size for each in marks):
        split.trained_share = sum(int(each.sum()) for each in marks) / tokens
    return split


def _length(row: Row) -> int | None:
    """A prompt is joined to the longer of its answers."""
    keys = [key for key in row if row[key].ndim and not key.startswith("decoder_")]
    sizes = {key: row[key].shape[-1] for key in keys if is_ids_key(key) or key in ("chosen_ids", "rejected_ids")}
    return int(max(sizes.values()) + (row["prompt_ids"].size if "prompt_ids" in row else 0)) if sizes else None


def _label_counts(rows: Sequence[Row], facts: ModelFacts) -> dict[str, int]:
    """Empty for a language model, for regression, and for more than `MAX_LABELS` classes."""
    key = next((key for key in ("labels", *rows[0]) if key in rows[0] and is_labels_key(key)), None)
    values = [row[key] for row in rows if key is not None and isinstance(row.get(key), np.ndarray)]
    if facts.vocabulary or not values or any(each.ndim > 1 for each in values):
        return {}
    flat = np.concatenate([each.reshape(-1) for each in values])
    is_multi_hot = facts.problem_type is not None or flat.dtype.kind != "i"
    if (
        is_multi_hot
        and {each.shape for each in values} == {(len(values[0].reshape(-1)),)}
        and np.isin(flat, (0, 1)).all()
    ):
        flat = np.nonzero(np.stack(values))[1]
    if flat.dtype.kind not in "iub" or len(counts := Counter(flat[flat != IGNORE].astype(int).tolist())) > MAX_LABELS:
        return {}
    return {str(label): counts[label] for label in sorted(counts)}
