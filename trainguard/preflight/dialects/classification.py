"""Prepares the job as `run_glue.py` and `run_classification.py` do."""

from typing import Any

import pyarrow as pa
import transformers

from trainguard.preflight.dialects import Job, loading
from trainguard.preflight.dialects.keys import GLUE_COLUMNS, ClassificationKeys
from trainguard.preflight.dialects.loading import Columns, LabelledSplits, ModelLoader, texts
from trainguard.preflight.errors import BadInput

_UNLABELLED = -1


def build(job: Job, keys: ClassificationKeys) -> Any:
    args = loading.load_arguments(job, transformers.TrainingArguments)
    loader = ModelLoader.for_script(job, keys)
    model_config = loader.config(keys.config_name)
    tokenizer = loader.tokenizer(keys.tokenizer_name, use_fast=keys.use_fast_tokenizer)

    splits = LabelledSplits(job, keys)
    fallback = next((name for name in ("validation", "validation_matched", "test") if name in splits.raw), None)
    splits.choose(
        evaluates=args.do_eval, train=keys.train_split_name, validation=keys.validation_split_name or fallback
    )
    label = keys.label_column_name or "label"
    columns = _text_columns(keys, splits.raw["train"].column_names)
    splits.require([*columns, label])
    problem_type, ids = _read_labels(splits, label, regression=keys.do_regression)
    if keys.shuffle_train_dataset:
        splits.raw["train"] = splits.raw["train"].shuffle(seed=keys.shuffle_seed)

    def encode(batch: Columns) -> Columns:
        labels = [_target(value, problem_type, ids) for value in batch[label]]
        return {**_tokenize([texts(batch, column) for column in columns], keys, tokenizer), "label": labels}

    rows = splits.mapped(encode, keep_columns=not args.remove_unused_columns)

    collator = transformers.default_data_collator
    if not keys.pad_to_max_length:
        collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=loading.pad_multiple(job))
    model_config.num_labels, model_config.problem_type = len(ids) or 1, problem_type
    transformers.set_seed(args.seed)
    auto = transformers.AutoModelForSequenceClassification
    model = loader.model(auto, model_config, ignore_mismatched_sizes=keys.ignore_mismatched_sizes)
    return loading.make_trainer(job, args, model, tokenizer, collator, rows)


def _text_columns(keys: ClassificationKeys, present: list[str]) -> tuple[str, ...]:
    if keys.task_name:
        return GLUE_COLUMNS[keys.task_name]
    if keys.names_its_columns:
        return tuple((keys.text_column_names or "sentence").split(","))
    if {"sentence1", "sentence2"} <= set(present):
        return "sentence1", "sentence2"
    return tuple(name for name in present if name != "label")[:2] or ("sentence",)


def _read_labels(splits: LabelledSplits, column: str, *, regression: bool | None) -> tuple[str, dict[Any, int]]:
    """The kind of problem that the label column poses, and the number that the model gets for each class."""
    values = {split: rows.with_format("arrow")[:].column(column) for split, rows in splits.raw.items()}
    for split, labels in values.items():
        if labels.null_count:
            row = labels.is_null().index(True).as_py()
            raise BadInput("data", f"row {row} of the {split} split has no {column!r}", splits.where(split))
    kind = values["train"].type
    if pa.types.is_floating(kind) if regression is None else regression:
        return "regression", {}
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    found = {
        label
        for labels in values.values()
        for chunk in labels.chunks
        for label in (chunk.flatten() if is_list else chunk).unique().to_pylist()
    } - {_UNLABELLED}
    if names := getattr(splits.raw["train"].features[column], "names", None):
        found = set(range(len(names)))
    if len(found) < 2:
        message = f"the column {column!r} holds fewer than two classes, so there is nothing to tell apart"
        raise BadInput("data", message, splits.where("train"))
    ordered = sorted(found, key=lambda label: (type(label).__name__, label))
    problem_type = "multi_label_classification" if is_list else "single_label_classification"
    return problem_type, {label: index for index, label in enumerate(ordered)}


def _target(label: Any, problem_type: str, ids: dict[Any, int]) -> Any:
    if problem_type == "multi_label_classification":
        return [float(name in label) for name in ids]
    return float(label) if problem_type == "regression" else ids.get(label, _UNLABELLED)


def _tokenize(parts: list[list[str]], keys: ClassificationKeys, tokenizer: Any) -> Any:
    if keys.names_its_columns:
        parts = [[keys.text_column_delimiter.join(row) for row in zip(*parts, strict=True)]]
    padding = "max_length" if keys.pad_to_max_length else False
    length = min(keys.max_seq_length, tokenizer.model_max_length)
    return tokenizer(*parts, padding=padding, max_length=length, truncation=True)
