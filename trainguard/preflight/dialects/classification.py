"""Prepares the job as `run_glue.py` does, or as `run_classification.py` does for a config that only it can read.

Unchanged, both scripts refuse to start without a `validation_file`, or with files that are neither JSON nor CSV. That
is only a note, because `trainguard run` trains such a config.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import transformers

from trainguard.checks.config.facts import Conflict
from trainguard.checks.data.facts import UnseenLabels
from trainguard.checks.run.facts.evaluation import EvalFailure
from trainguard.engine.bad_input import BadInput
from trainguard.preflight.dialects import ConfigJob, loading, metrics
from trainguard.preflight.dialects.keys import GLUE_COLUMNS, RUN_CLASSIFICATION_KEYS, ClassificationKeys
from trainguard.preflight.dialects.labelled import LabelledSplits
from trainguard.preflight.dialects.loading import Columns, ModelLoader, texts
from trainguard.preflight.dialects.refusal import conflict

GLUE, GENERAL = "run_glue.py", "run_classification.py"
_REGRESSION, _ONE_LABEL, _MANY_LABELS = "regression", "single_label_classification", "multi_label_classification"
_UNLABELLED = -1
_MAX_ROWS_NAMED = 1000


@dataclass(frozen=True)
class Labels:
    """The problem type that the label column implies, and the id of each class."""

    problem_type: str
    ids: dict[Any, int]

    @property
    def outputs(self) -> int:
        return 1 if self.problem_type == _REGRESSION else max(len(self.ids), 2)

    def target(self, label: Any) -> Any:
        if self.problem_type == _MANY_LABELS:
            return [float(name in label) for name in self.ids]
        return float(label) if self.problem_type == _REGRESSION else self.ids.get(label, _UNLABELLED)


def build(job: ConfigJob, keys: ClassificationKeys) -> Any:
    args = loading.load_arguments(job, transformers.TrainingArguments)
    loader = ModelLoader.for_script(job, keys)
    model_config = loader.config(keys.config_name)
    tokenizer = loader.tokenizer(keys.tokenizer_name, use_fast=keys.use_fast_tokenizer)

    splits, label = _load_splits(job, keys, args), keys.label_column_name or "label"
    script = _script(job, keys, splits.raw["train"], label)
    columns = _text_columns(keys, _has_general_key(job), splits.raw["train"].column_names)
    setting = "text_column_names" if label in splits.raw["train"].column_names else "label_column_name"
    splits.require([*columns, label], setting, splits=("train", "validation"))
    splits.require([*columns, label] if script == GLUE and not keys.do_regression else columns, splits=("test",))
    _require_fitting_columns(job, keys, splits, script, columns)
    labels = _read_labels(job, keys, splits, script, label)
    _note_script_limits(job, keys, script, columns)
    if keys.pad_to_max_length and tokenizer.pad_token is None:
        where = job.config.where("tokenizer_name", "model_name_or_path")
        fix = "Save the tokenizer with a pad_token, and the model's config with its pad_token_id"
        raise conflict("pad_to_max_length", where, f"The tokenizer has no pad token, but {script} pads every row", fix)
    if keys.shuffle_train_dataset:
        splits.raw["train"] = splits.raw["train"].shuffle(seed=keys.shuffle_seed)

    def encode(batch: Columns) -> Columns:
        parts = [texts(batch, column) for column in columns]
        if keys.text_column_names:
            parts = [[keys.text_column_delimiter.join(row) for row in zip(*parts, strict=True)]]
        padding = "max_length" if keys.pad_to_max_length else False
        length = min(keys.max_seq_length, tokenizer.model_max_length)
        encoded = tokenizer(*parts, padding=padding, max_length=length, truncation=True)
        return {**encoded, "label": [labels.target(value) for value in batch[label]]}

    keep_columns = not args.remove_unused_columns
    rows = {split: splits.mapped(split, encode, keep_columns=keep_columns) for split in splits.for_trainer}

    collator = transformers.default_data_collator
    if not keys.pad_to_max_length:
        collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=loading.pad_multiple(job))
    if loader.has_weights and not (keys.config_name or keys.ignore_mismatched_sizes or job.source.cut):
        _require_same_head(model_config, labels, loader.where)
    model_config.num_labels, model_config.problem_type = labels.outputs, labels.problem_type
    transformers.set_seed(args.seed)
    auto = transformers.AutoModelForSequenceClassification
    model = loader.model(auto, model_config, ignore_mismatched_sizes=keys.ignore_mismatched_sizes)
    if job.scratch and "validation" in rows:
        _require_two_classes(job, keys, labels, rows["validation"], args)
    compute_metrics = metrics.declare(job, args, script, _metric_names(keys, labels))
    return loading.make_trainer(job, args, model, tokenizer, collator, rows, compute_metrics)


def _load_splits(job: ConfigJob, keys: ClassificationKeys, args: Any) -> LabelledSplits:
    if keys.test_file and keys.files and not args.do_predict:
        problem = (
            "test_file needs do_predict: without it, the script loads no test split and then crashes looking for one"
        )
        raise conflict("test_file", job.config.where("test_file"), problem, "Set do_predict: true, or remove test_file")
    named = {split: getattr(keys, f"{split}_split_name") for split in ("train", "validation", "test")}
    also = (*named.values(), "validation_matched", "test_matched")
    splits = LabelledSplits(job, keys, args, test_file=keys.test_file, also=also)
    for name in keys.remove_splits.split(",") if keys.remove_splits else ():
        loading.pick_split(
            splits.raw, name, "remove_splits", job.config.where("remove_splits"), f"Remove {name} from remove_splits"
        )
        del splits.raw[name]
    fallbacks = {
        "validation": ("validation", "validation_matched", *(["test"] if args.do_eval else [])),
        "test": ("test", "test_matched"),
    }
    for split, names in fallbacks.items():
        named[split] = named[split] or next((name for name in names if name in splits.raw), None)
    splits.choose(even_if_unused=True, **named)
    return splits


def _has_general_key(job: ConfigJob) -> bool:
    return any(job.config.value(key) is not None for key in RUN_CLASSIFICATION_KEYS)


def _script(job: ConfigJob, keys: ClassificationKeys, train: Any, label: str) -> str:
    has_lists = label in train.column_names and _is_list(train.data.column(label).type)
    return GENERAL if (_has_general_key(job) or has_lists) and not keys.task_name else GLUE


def _text_columns(keys: ClassificationKeys, has_general_key: bool, present: list[str]) -> tuple[str, ...]:
    if keys.task_name:
        return GLUE_COLUMNS[keys.task_name]
    if has_general_key:
        return tuple((keys.text_column_names or "sentence").split(","))
    if {"sentence1", "sentence2"} <= set(present):
        return "sentence1", "sentence2"
    return tuple(name for name in present if name != "label")[:2] or ("sentence",)


def _require_fitting_columns(
    job: ConfigJob, keys: ClassificationKeys, splits: LabelledSplits, script: str, columns: tuple[str, ...]
) -> None:
    train = splits.raw["train"]
    for name in keys.remove_columns.split(",") if keys.remove_columns else ():
        if name not in train.column_names:
            problem = f"Unknown column {name!r} in remove_columns: the dataset has {', '.join(train.column_names)}"
            raise conflict(
                "remove_columns", job.config.where("remove_columns"), problem, f"Remove {name} from remove_columns"
            )
    for name in columns if len(train) else ():
        if not isinstance(value := train[0][name], str | list):
            problem = (
                f"The column {name!r} is not text, but {script} would tokenize it: its first value is {value!r:.40}"
            )
            where = job.config.where("text_column_names", "dataset_name", "train_file")
            raise conflict(
                "text_column_names", where, problem, f"Set text_column_names to the text columns, and use {GENERAL}"
            )


def _read_labels(job: ConfigJob, keys: ClassificationKeys, splits: LabelledSplits, script: str, column: str) -> Labels:
    present = {split: rows for split, rows in splits.raw.items() if column in rows.column_names}
    values = {split: rows.with_format("arrow")[:].column(column) for split, rows in present.items()}
    for split in splits.for_trainer:
        if values[split].null_count:
            row = values[split].is_null().index(True).as_py()
            raise BadInput("data", f"row {row} of the {split} split has no {column!r}", splits.where(split))
    kind = values["train"].type
    if pa.types.is_floating(kind) if keys.do_regression is None else keys.do_regression:
        return Labels(_REGRESSION, {})

    classes = {split: _classes(labels) for split, labels in values.items()}
    found = set().union(*classes.values())
    if names := getattr(splits.raw["train"].features[column], "names", None):
        found = set(range(len(names)))
    if script == GLUE and not (keys.task_name or job.source.cut):
        for split in classes:
            _report_unseen(splits, split, values[split], classes[split] - classes["train"], classes["train"])
    if len(found) < 2 and not job.source.cut:
        problem = f"There is nothing to classify: the column {column!r} has fewer than two classes"
        raise conflict("label_column_name", splits.where("train"), problem, "Add rows of the other classes")
    ordered = sorted(found, key=lambda label: (type(label).__name__, label))
    return Labels(_MANY_LABELS if _is_list(kind) else _ONE_LABEL, {label: at for at, label in enumerate(ordered)})


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _classes(labels: pa.ChunkedArray) -> set[Any]:
    chunks = (chunk.flatten() if _is_list(labels.type) else chunk for chunk in labels.chunks)
    return {label for chunk in chunks for label in chunk.unique().to_pylist()} - {_UNLABELLED, None}


def _report_unseen(splits: LabelledSplits, split: str, values: Any, unseen: set[Any], classes: set[Any]) -> None:
    if unseen:
        rows = tuple(row for row, label in enumerate(values.to_pylist()) if label in unseen)[:_MAX_ROWS_NAMED]
        unknown, known = (tuple(sorted(f"{label!r:.40}" for label in group)) for group in (unseen, classes))
        fact = UnseenLabels(unknown, known, rows, splits.where(split))
        splits.reporter.emit(fact, "eval" if split == "validation" else split)


def _note_script_limits(job: ConfigJob, keys: ClassificationKeys, script: str, columns: tuple[str, ...]) -> None:
    """What the example scripts require, though `examples/train.py` and adapted copies of them train without it."""
    needs = {}
    endings = {Path(file).suffix for file in keys.files.values()}
    if keys.files and not (keys.validation_file and endings in ({".csv"}, {".json"})):
        needs["a train_file and a validation_file that both end in .json or both in .csv"] = "Set both files"
    if script == GENERAL and not keys.text_column_names and columns != ("sentence",):
        needs["a column named 'sentence'"] = f"Set text_column_names: {','.join(columns)}"
    if job.reporter and needs:
        problem = f"An unmodified {script} would reject this config: it needs {', and '.join(needs)}"
        where = job.config.where("dataset_name", "train_file")
        job.reporter.emit(Conflict("train_file", where, problem, ". ".join(needs.values()), severity="note"))


def _require_same_head(model_config: Any, labels: Labels, where: str) -> None:
    """Loading would compare the shapes of the saved head, which a check does not read."""
    has_head = any(name.endswith("ForSequenceClassification") for name in model_config.architectures or ())
    if has_head and model_config.num_labels != labels.outputs:
        sizes = f"it has {model_config.num_labels} outputs, but the labels need {labels.outputs}"
        problem = f"The saved classification head does not fit: {sizes}"
        raise conflict(
            "ignore_mismatched_sizes", where, problem, "Set ignore_mismatched_sizes: true to train a new head"
        )


def _require_two_classes(job: ConfigJob, keys: ClassificationKeys, labels: Labels, rows: Any, args: Any) -> None:
    is_binary_metric = keys.metric_name in metrics.BINARY and not args.prediction_loss_only
    if job.reporter and is_binary_metric and labels.problem_type == _ONE_LABEL:
        count = len(rows.unique("label"))
        if count > 2:
            error = f"{GENERAL} computes {keys.metric_name} for two classes, but the evaluation rows have {count}"
            fix, where = "Set metric_name: accuracy", job.config.where("metric_name")
            job.reporter.emit(EvalFailure("eval", error, fix, where, certain=True))


def _metric_names(keys: ClassificationKeys, labels: Labels) -> tuple[str, ...] | None:
    if keys.task_name:
        return metrics.BY_GLUE_TASK.get(keys.task_name, metrics.ACCURACY)
    name = keys.metric_name or {_REGRESSION: "mse", _MANY_LABELS: "f1", _ONE_LABEL: "accuracy"}[labels.problem_type]
    return (name,) if name in metrics.SELF_NAMED else None
