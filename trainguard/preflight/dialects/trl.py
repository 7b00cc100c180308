"""Builds TRL's own trainer from a recipe, as `trl sft` and `trl dpo` do."""

import os
from collections.abc import Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
import trl

from trainguard.compat.datasets_ import no_download_count
from trainguard.compat.transformers_ import weightless
from trainguard.preflight.config_files.types import typed_values
from trainguard.preflight.data_files.loaded import inspect_loaded
from trainguard.preflight.data_files.loading import Files, local_files
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.keys import TrlKeys, require_model_path
from trainguard.preflight.dialects.loading import ModelLoader, load_arguments, load_data, pick_split
from trainguard.preflight.dialects.refusal import as_refusal
from trainguard.preflight.errors import EmptySplit, Reported, as_bad_input, cause
from trainguard.preflight.scan.preparation import watching_preparation
from trainguard.preflight.trainer import skip_packed_leak
from trainguard.preflight.user_collator import make_collator

_SFT_COLUMNS = (("messages",), ("prompt", "completion"), ("conversations",), ("input_ids",))


def build(job: Job, keys: TrlKeys) -> Any:
    config, reporter = job.config, job.reporter
    given = {key: value for schema in job.schemas for key, value in typed_values(config, schema).items()}
    with as_bad_input("config", "TRL refuses these arguments", str(config.path)):
        if not job.scratch:
            os.environ.update({key: str(value) for key, value in (keys.env or {}).items()})
        with as_bad_input("config", "TRL refuses this mixture", config.where("datasets")):
            mixture = trl.DatasetMixtureConfig(**typed_values(config, trl.DatasetMixtureConfig))
        script, args, model_args = (load_arguments(job, schema, "TRL") for schema in job.schemas[1:4])
        peft_config = trl.get_peft_config(model_args)
        options = {
            "revision": model_args.model_revision,
            "trust_remote_code": given.get("trust_remote_code", False),
            "attn_implementation": model_args.attn_implementation,
            "dtype": model_args.dtype,
            **(args.model_init_kwargs or {}),
        }
    loader = ModelLoader(job, model_args.model_name_or_path, options)
    if job.scratch:
        job.disabled += [key for key in ("load_in_4bit", "load_in_8bit", "env") if given.get(key)]

    # The data comes first, so that its faults are found even where the model cannot be reached.
    rows, files = _load_splits(job, script, mixture, args)
    require_model_path(model_args.model_name_or_path, "model_name_or_path", config)
    has_vision = "vision_config" in loader.config().sub_configs
    tokenizer = loader.tokenizer(auto=transformers.AutoProcessor if has_vision else transformers.AutoTokenizer)
    parts = {
        "args": args,
        "train_dataset": rows["train"],
        "eval_dataset": rows.get("eval"),
        "processing_class": tokenizer,
        "data_collator": make_collator(job.collator, tokenizer) if job.collator else None,
        "peft_config": peft_config,
    }
    kind = trl.DPOTrainer if isinstance(args, trl.DPOConfig) else trl.SFTTrainer
    transformers.set_seed(args.seed)
    with as_refusal("TRL refuses this job", config, job.disabled), ExitStack() as stack:
        if job.scratch or not loader.has_weights:
            args.model_init_kwargs = None
            for role in ("model", "ref_model") if kind is trl.DPOTrainer and peft_config is None else ("model",):
                transformers.set_seed(args.seed)
                model_config = loader.config()
                parts[role] = loader.model(weightless.trl_auto_class(model_config), model_config)
                if not job.weights:
                    stack.enter_context(weightless.without_values(parts[role]))
        else:
            quantisation = trl.get_quantization_config(model_args)
            args.model_init_kwargs = options | ({"quantization_config": quantisation} if quantisation else {})
            parts["model"] = model_args.model_name_or_path
        if reporter:
            stack.enter_context(watching_preparation(reporter, files))
        try:
            trainer = (weightless.for_checking(kind) if job.scratch else kind)(**parts)
        except Exception as error:
            if reporter and reporter.has_error("chat-role-unknown", "data-file-misread", "column-missing"):
                raise Reported("data", f"TRL cannot prepare the rows: {cause(error)}") from error
            raise

    if reporter and "attn_implementation" in job.disabled and (given.get("packing") or given.get("padding_free")):
        skip_packed_leak(reporter, options["attn_implementation"])
    if mixture.datasets and script.dataset_name:
        job.unread.append(f"{config.where('dataset_name')}: 'dataset_name' is not read, as datasets is set")
    return trainer


def _load_splits(job: Job, script: Any, mixture: Any, args: Any) -> tuple[dict[str, Any], list[Path]]:
    """The `train` rows, the `eval` rows if the run evaluates, and the local files that they come from."""
    config, reporter = job.config, job.reporter
    where = config.where("datasets" if mixture.datasets else "dataset_name")
    names = {"train": script.dataset_train_split}
    if args.eval_strategy != "no":
        names["eval"] = script.dataset_test_split
    wanted: list[tuple[str, ...]] = [("chosen", "rejected")]
    if not isinstance(args, trl.DPOConfig):
        wanted = [(args.dataset_text_field,), *_SFT_COLUMNS]
    files: Files = {}
    if mixture.datasets:
        if not all(isinstance(getattr(part, "path", None), str) for part in mixture.datasets):
            message = "each entry of datasets must be a mapping with a path, such as `- path: json`"
            raise config.error(message, "datasets")
        if job.source.rows and (mixture.test_split_size or 0) >= 1:
            job.source.rows += int(mixture.test_split_size)
        paths = [path for part in mixture.datasets for path in _inspect_part(job, part, mixture, wanted, where)]
        loader = mock.patch("datasets.load_dataset", job.source.load)
        with as_bad_input("data", "cannot load the mixture", where), no_download_count(), loader:
            loaded = trl.get_dataset(mixture)
    elif script.dataset_name:
        files = local_files(script.dataset_name, None)
        paths = [path for name in names.values() for path in files.get(name, ())]
        options = {"name": script.dataset_config, "streaming": script.dataset_streaming}
        job.source.splits = set(names.values())
        loaded = load_data(job, script.dataset_name, files, where, **options)
    else:
        raise config.error("no training data is named: set dataset_name or datasets", "dataset_name")

    splits = {}
    for split, name in names.items():
        key = "dataset_train_split" if split == "train" else "dataset_test_split"
        fix = f"set {'test_split_size' if mixture.datasets and split == 'eval' else key}"
        place = config.where(key, "eval_strategy" if split == "eval" else "dataset_name")
        rows = splits[split] = pick_split(loaded, name, key, place, fix)
        if isinstance(rows, Sized) and len(rows) == 0:
            raise EmptySplit(f"{name!r} has no rows", split, where)
        if not mixture.datasets:
            inspect_loaded(reporter, rows, files, name, wanted)
    return splits, paths


def _inspect_part(job: Job, part: Any, mixture: Any, wanted: list[tuple[str, ...]], where: str) -> list[Path]:
    """Loads one dataset of a mixture alone, while its rows still match its lines. TRL then finds it in the cache."""
    if (reporter := job.reporter) is None:
        return []
    with as_bad_input("data", f"cannot find the data {part.path!r}", where):
        files = {} if part.data_dir else local_files(part.path, part.data_files)
    options = {name: getattr(part, name) for name in ("name", "data_dir", "data_files", "split")}
    rows = load_data(job, part.path, files, where, streaming=mixture.streaming, **options)
    is_whole = part.split in files
    needed = [tuple(part.columns)] if part.columns else wanted
    optional = [column for column in part.columns or () if not any(column in group for group in wanted)]
    inspect_loaded(
        reporter, rows, files if is_whole else {}, part.split if is_whole else "train", needed, nullable=optional
    )
    return [path for paths in files.values() for path in paths]
