"""Loads and tokenizes the text as `run_clm.py` and `run_mlm.py` do."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from trainguard.compat.datasets_ import load_dataset, means_no_rows
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.data_files import diagnosing, inspect_loaded, local_files
from trainguard.preflight.dialects.language_modeling.keys import LOADERS, Keys, empty_file
from trainguard.preflight.errors import BadInput, EmptySplit, Reported, as_bad_input
from trainguard.preflight.intake import Intake

Columns = dict[str, list[Any]]


def load_splits(config: Config, keys: Keys, intake: Intake | None, *, masked: bool, evaluates: bool) -> dict[str, Any]:
    """The raw `train` and `validation` splits. Where there is no second, it is cut from the first."""
    options = {"cache_dir": keys.cache_dir, "token": keys.token, "streaming": keys.streaming}
    files = local_files(keys.dataset_name, keys.files) if intake else {}
    splits, stops = {}, []
    if keys.dataset_name:
        name, where = keys.dataset_name, config.where("dataset_name")
        with as_bad_input("data", f"cannot load the data {name!r}", where), diagnosing(intake, files):
            splits = dict(_load(name, "train", where, name, name=keys.dataset_config_name, **options))
        if "train" not in splits:
            raise BadInput("data", f"{keys.dataset_name!r} has no train split, only {', '.join(splits)}", where)
    for split in ("train", "validation"):
        where = config.where("dataset_name", f"{split}_file")
        try:
            with as_bad_input("data", f"cannot load the data {keys.files.get(split, keys.dataset_name)!r}", where):
                if file := keys.files.get(split):
                    loader = LOADERS[Path(file).suffix.lower()]
                    extra = {"keep_linebreaks": keys.keep_linebreaks} if loader == "text" and not masked else {}
                    with diagnosing(intake, {split: files.get(split, [])}):
                        splits[split] = _load(file, split, where, loader, data_files=file, **options, **extra)["train"]
                if split in splits and (split == "train" or evaluates):
                    inspect_loaded(intake, splits[split], files, split, [("text",)], or_first=True)
        except Reported as reported:  # The other split's problems belong in the same report.
            stops.append(reported)
    if stops:
        raise stops[0]
    if "validation" not in splits:
        splits["train"], splits["validation"] = _cut(splits["train"], keys)
    return splits


def prepare(raw: Any, split: str, config: Config, keys: Keys, tokenizer: Any, *, length: int, masked: bool) -> Any:
    """The rows that Trainer gets for one split."""
    where = config.where("dataset_name", f"{split}_file", "train_file")
    if not keys.streaming and len(raw) == 0:
        fix = "add text, or change validation_split_percentage"
        raise EmptySplit(f"the data set is empty: the {split} split has no rows", where, split=split, fix=fix)
    options: dict[str, Any] = {"batched": True}
    if not keys.streaming:
        options |= {"num_proc": keys.preprocessing_num_workers, "load_from_cache_file": not keys.overwrite_cache}
    with as_bad_input("data", f"cannot read the {split} split", where):
        columns = list(raw.column_names or next(iter(raw), {"text": ""}))
    column = "text" if "text" in columns else columns[0]
    by_line = masked and keys.line_by_line
    encode = partial(tokenizer, return_special_tokens_mask=True) if masked else tokenizer
    if by_line:
        padding = "max_length" if keys.pad_to_max_length else False
        encode = partial(encode, padding=padding, truncation=True, max_length=length)

    with as_bad_input("data", f"cannot tokenize the column {column!r} of the {split} split", where):
        tokenize = partial(_tokenize, encode=encode, column=column, drop_blank=by_line)
        rows = tokenized = raw.map(tokenize, remove_columns=columns, **options)
        if not by_line:
            rows = tokenized.map(partial(_blocks, length=length, with_labels=not masked), **options)
        is_empty = next(iter(rows), None) is None
    if is_empty and by_line:
        message = f"the data set is empty: every line of the {split} split is blank"
        raise EmptySplit(message, where, split=split, fix="name data that has text")
    if is_empty:
        tokens = sum(len(row["input_ids"]) for row in tokenized)
        message = f"the data set is empty: the {split} split's {tokens:,} tokens fill no block of {length:,}"
        fix = f"add text, or lower {'max_seq_length' if masked else 'block_size'}"
        raise EmptySplit(message, where, split=split, fix=fix)

    limit = keys.max_train_samples if split == "train" else keys.max_eval_samples
    if limit is None:
        return rows
    return rows.take(limit if keys.streaming else min(limit, len(rows)))


def _load(source: str, split: str, where: str, path: str, **options: Any) -> Any:
    try:
        splits = load_dataset(path, **options)
        if options["streaming"] and "train" in splits:
            next(iter(splits["train"]), None)  # A stream fails only once it is read.
        return splits
    except Exception as error:
        if means_no_rows(error):
            raise empty_file(source, split, where) from error
        raise


def _cut(rows: Any, keys: Keys) -> tuple[Any, Any]:
    share = keys.validation_split_percentage
    if keys.streaming:
        return (
            rows.filter(lambda _, index: index % 100 >= share, with_indices=True),
            rows.filter(lambda _, index: index % 100 < share, with_indices=True),
        )
    if len(rows) == 0:
        return rows, rows
    border = datasets.ReadInstruction("train", to=share, unit="%").to_absolute({"train": len(rows)})[0].to
    return rows.select(range(border, len(rows)) if border < len(rows) else []), rows.select(range(border))


def _tokenize(batch: Columns, *, encode: Any, column: str, drop_blank: bool) -> Columns:
    texts = batch[column]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"a row holds {text!r:.60}, which is not text")
    if drop_blank:
        texts = [text for text in texts if text.strip()]
    return dict(encode(texts)) if texts else {name: [] for name in encode([""])}


def _blocks(batch: Columns, *, length: int, with_labels: bool) -> Columns:
    """Join the rows, and cut them into equal blocks. The remainder is dropped."""
    blocks = {}
    for name in batch:
        joined = list(chain.from_iterable(batch[name]))
        blocks[name] = [joined[start : start + length] for start in range(0, len(joined) - length + 1, length)]
    return {**blocks, "labels": blocks["input_ids"]} if with_labels else blocks
