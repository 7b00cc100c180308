"""Prepares the job as `run_glue.py` and `run_classification.py` do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from trainguard.compat.transformers_ import weightless
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.config_files.types import typed_values
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.classification.keys import GLUE, GLUE_COLUMNS, ClassificationKeys
from trainguard.preflight.dialects.classification.labels import Labels, read_labels
from trainguard.preflight.dialects.language_modeling.keys import read_keys
from trainguard.preflight.dialects.language_modeling.model import load_model_config, load_tokenizer
from trainguard.preflight.dialects.paired.data import Columns, Splits, texts
from trainguard.preflight.dialects.paired.job import load_model, make_trainer, pad_multiple, read_arguments
from trainguard.preflight.errors import BadInput
from trainguard.preflight.intake import Intake
from trainguard.preflight.user_collator import make_collator


def build_job(
    config: Config, scratch: Path | None, collator: Callable[..., Any] | None, intake: Intake, *, weights: bool
) -> Job:
    keys = ClassificationKeys(**typed_values(config, ClassificationKeys))
    task = keys.task_name and keys.task_name.lower()
    config = _with_glue(config, task) if task else config
    common = read_keys(config)
    args, disabled = read_arguments(config, transformers.TrainingArguments, scratch)
    model_config, tokenizer = load_model_config(config, common), load_tokenizer(config, common)

    splits = Splits(config, common, intake)
    fallback = next((name for name in ("validation", "validation_matched", "test") if name in splits.raw), None)
    splits.choose(
        evaluates=args.do_eval, train=keys.train_split_name, validation=keys.validation_split_name or fallback
    )
    label = keys.label_column_name or "label"
    columns = GLUE_COLUMNS[task] if task else _text_columns(keys, splits.raw["train"].column_names)
    splits.require([*columns, label])
    labels = read_labels(splits, label, regression=keys.do_regression)
    if keys.shuffle_train_dataset:
        splits.raw["train"] = splits.raw["train"].shuffle(seed=keys.shuffle_seed)
    encode = partial(_encode, keys=keys, tokenizer=tokenizer, columns=columns, label=label, labels=labels)
    rows = splits.mapped(encode, keep_columns=not args.remove_unused_columns)

    if collator:
        collator = make_collator(collator, tokenizer)
    elif not keys.pad_to_max_length:
        collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=pad_multiple(config))
    model_config.num_labels, model_config.problem_type = len(labels.ids) or 1, labels.problem_type
    transformers.set_seed(args.seed)
    auto, mismatched = transformers.AutoModelForSequenceClassification, keys.ignore_mismatched_sizes
    trainer = make_trainer(
        weightless.WeightlessTrainer if scratch else transformers.Trainer,
        config,
        rows,
        model=load_model(auto, config, common, model_config, weights=weights, ignore_mismatched_sizes=mismatched),
        args=args,
        processing_class=tokenizer,
        data_collator=collator or transformers.default_data_collator,
    )
    return Job(trainer, [], disabled)


def _with_glue(config: Config, task: str) -> Config:
    """`task_name` is short for a dataset's name and its subset."""
    entry = config.entries["task_name"]
    if task not in GLUE_COLUMNS:
        message = f"task_name must be one of {', '.join(sorted(GLUE_COLUMNS))}, not {task!r:.80}"
        raise BadInput("config", message, entry.where)
    meant = {"dataset_name": GLUE, "dataset_config_name": task}
    entries = {key: replace(entry, value=value, spelling=None) for key, value in meant.items()}
    return replace(config, entries={**config.entries, **entries})


def _text_columns(keys: ClassificationKeys, present: list[str]) -> tuple[str, ...]:
    if keys.names_its_columns:
        return tuple((keys.text_column_names or "sentence").split(","))
    if {"sentence1", "sentence2"} <= set(present):
        return "sentence1", "sentence2"
    return tuple(name for name in present if name != "label")[:2] or ("sentence",)


def _encode(
    batch: Columns, *, keys: ClassificationKeys, tokenizer: Any, columns: tuple[str, ...], label: str, labels: Labels
) -> Columns:
    parts = [texts(batch, column) for column in columns]
    if keys.names_its_columns:
        parts = [[keys.text_column_delimiter.join(row) for row in zip(*parts, strict=True)]]
    encoded = tokenizer(
        *parts,
        padding="max_length" if keys.pad_to_max_length else False,
        max_length=min(keys.max_seq_length, tokenizer.model_max_length),
        truncation=True,
    )
    return {**encoded, "label": [labels.encode(value) for value in batch[label]]}
