"""Builds the TRL trainer from a recipe, as `trl sft`, `trl grpo` and its other commands do."""

import os
from collections.abc import Callable, Sized
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers
import trl

from trainguard.checks.config.readers.read import Config
from trainguard.checks.config.readers.types import typed_values
from trainguard.checks.data.facts import Overlap
from trainguard.checks.data.readers.files.loaded import inspect_loaded
from trainguard.checks.data.readers.files.loading import Files, local_files
from trainguard.checks.data.readers.repeats import hashed_rows, stored_overlap
from trainguard.checks.update.monitors.adapters import read_targets
from trainguard.compat.datasets_ import loading_with, no_download_count
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.models import patch_device_moves, patch_from_pretrained
from trainguard.compat.transformers_ import weightless
from trainguard.compat.transformers_.arguments import with_world_size
from trainguard.engine.bad_input import BadInput, EmptySplit, Reported, as_bad_input, cause
from trainguard.preflight.dialects import ConfigJob
from trainguard.preflight.dialects.keys import TrlKeys, absent, require_model_path
from trainguard.preflight.dialects.loading import ModelLoader, load_arguments, load_data, pick_split
from trainguard.preflight.dialects.lora_targets import linear_layers, naming_layers
from trainguard.preflight.dialects.refusal import Refused, as_refusal, wrong_value
from trainguard.preflight.dialects.reward_names import custom_reward_names, load_rewards
from trainguard.preflight.scan.duplicates import report_duplicates
from trainguard.preflight.scan.preparation import watching_preparation
from trainguard.preflight.trainer import skip_packed_leak
from trainguard.preflight.user_collator import make_collator

_PAIRS = ("chosen", "rejected")
_COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "SFT": [("messages",), ("prompt", "completion"), ("conversations",), ("input_ids",)],
    "DPO": [_PAIRS],
    "KTO": [("prompt", "completion", "label"), _PAIRS],
    "Reward": [_PAIRS, ("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids")],
    "GRPO": [("prompt",)],
    "RLOO": [("prompt",)],
}
_RULES_ABOUT_ROWS = ("chat-role-unknown", "data-file-misread", "column-missing", "labels-degenerate")
_USUAL_PROCESSES = (2, 4, 8, 16, 32, 64)


def build(job: ConfigJob, keys: TrlKeys) -> Any:
    config, reporter = job.config, job.reporter
    given = _given(job)
    with as_bad_input("config", "TRL rejects these arguments", str(config.path)):
        if not job.scratch:
            os.environ.update({key: str(value) for key, value in (keys.env or {}).items()})
        with as_bad_input("config", "TRL rejects this dataset mixture", config.where("datasets")):
            mixture = trl.DatasetMixtureConfig(**typed_values(config, trl.DatasetMixtureConfig))
        script, model_args = (load_arguments(job, job.schemas[place], "TRL") for place in (1, 3))
        method, generates = job.schemas[2].__name__.removesuffix("Config"), hasattr(script, "reward_funcs")
        args = _for_processes(job) if generates and job.scratch else load_arguments(job, job.schemas[2], "TRL")
        with as_refusal("PEFT rejects these arguments", config, job.disabled):
            peft_config = trl.get_peft_config(model_args)
        options = _model_options(model_args, given, args.model_init_kwargs)
    loader = ModelLoader(job, model_args.model_name_or_path, options)
    if job.scratch:
        job.disabled += [key for key in ("load_in_4bit", "load_in_8bit", "env") if given.get(key)]

    # These come first, so that their faults are found even where the model cannot be reached.
    with as_bad_input("config", "cannot load the rewards", config.where("reward_funcs")):
        rewards = load_rewards(job, script) if generates else None
    rows, files = _load_splits(job, script, mixture, args, _wanted_columns(method, script, args))
    require_model_path(model_args.model_name_or_path, "model_name_or_path", config)
    _require_template(getattr(args, "chat_template_path", None) or "", config)
    has_vision = "vision_config" in loader.config().sub_configs and method != "Reward"
    tokenizer = loader.tokenizer(auto=transformers.AutoProcessor if has_vision else transformers.AutoTokenizer)
    parts = {
        "args": args,
        "train_dataset": rows["train"],
        "eval_dataset": rows.get("eval"),
        "processing_class": tokenizer,
        "peft_config": peft_config,
    }
    if rewards is None:
        parts["data_collator"] = make_collator(job.collator, tokenizer) if job.collator else None
    else:
        parts["reward_funcs"] = rewards
        _prepare_for_prompts(job, parts)
    kind = getattr(trl, f"{method}Trainer")
    transformers.set_seed(args.seed)
    layers: list[str] = []
    with (
        naming_layers(peft_config, layers),
        as_refusal("TRL rejects this job", config, job.disabled),
        ExitStack() as stack,
    ):
        if job.scratch or not loader.has_weights:
            args.model_init_kwargs = None
            for role in ("model", "ref_model") if method in ("DPO", "KTO") and peft_config is None else ("model",):
                transformers.set_seed(args.seed)
                parts[role] = _model(loader, scores=method == "Reward")
                if not job.weights:
                    stack.enter_context(weightless.without_values(parts[role]))
            layers += linear_layers(parts["model"]) if peft_config is not None else []
            if generates and job.scratch:  # The trainer loads its reference and its reward model by their names.
                if (
                    options["revision"] not in (None, "main")
                    or options["trust_remote_code"]
                    or given.get("model_init_kwargs")
                ):
                    args.model_init_kwargs = dict(options)
                patch_from_pretrained(patcher := stack.enter_context(Patcher()), job.disabled, {}, weights=job.weights)
                patch_device_moves(patcher)
        else:
            quantisation = trl.get_quantization_config(model_args)
            args.model_init_kwargs = options | ({"quantization_config": quantisation} if quantisation else {})
            parts["model"] = model_args.model_name_or_path
        if reporter:
            stack.enter_context(watching_preparation(reporter, files))
        try:
            trainer = (weightless.for_checking(kind) if job.scratch else kind)(**parts)
        except Exception as error:
            if reporter and reporter.has_error(*_RULES_ABOUT_ROWS):
                raise Reported("data", f"TRL cannot prepare the rows: {cause(error)}") from error
            raise

    if reporter and "attn_implementation" in job.disabled and (given.get("packing") or given.get("padding_free")):
        skip_packed_leak(reporter, options["attn_implementation"])
    if mixture.datasets and script.dataset_name:
        job.unread.append(f"{config.where('dataset_name')}: 'dataset_name' has no effect, as datasets is set")
    return trainer


def parts_of_recipe(job: ConfigJob, keys: TrlKeys) -> dict[str, Callable[[], None]]:
    return {"model": partial(_judge_model, job), "data": partial(_judge_rows, job)}


def _judge_model(job: ConfigJob) -> None:
    assert job.reporter is not None
    model_args, given = load_arguments(job, job.schemas[3], "TRL"), _given(job)
    if not (name := given.get("model_name_or_path")):
        return
    require_model_path(name, "model_name_or_path", job.config)
    extra = given.get("model_init_kwargs")
    loader = ModelLoader(job, name, _model_options(model_args, given, extra if isinstance(extra, dict) else None))
    model = _model(loader, scores=job.schemas[2].__name__ == "RewardConfig")
    with as_refusal("PEFT rejects these arguments", job.config, ()):
        peft_config = trl.get_peft_config(model_args)
    if peft_config is not None:
        job.reporter.emit(read_targets("default", peft_config, model))


def _judge_rows(job: ConfigJob) -> None:
    """Only a local dataset is read, as nothing should be downloaded for a job that cannot run."""
    assert job.reporter is not None
    script, given = load_arguments(job, job.schemas[1], "TRL"), _given(job)
    name = script.dataset_name or ""
    if given.get("datasets") or not (name.startswith((".", "/")) or (name and local_files(name, None))):
        return
    args = SimpleNamespace(
        eval_strategy=given.get("eval_strategy") or "no", dataset_text_field=given.get("dataset_text_field") or "text"
    )
    wanted = _wanted_columns(job.schemas[2].__name__.removesuffix("Config"), script, args)
    rows, _ = _load_splits(job, script, SimpleNamespace(datasets=[]), args, wanted)
    report_duplicates(job.reporter, "train", rows["train"])
    if (held_out := hashed_rows(rows.get("eval"))) and (train := hashed_rows(rows["train"])):
        overlap = stored_overlap(train, held_out)
        job.reporter.emit(Overlap(overlap.eval_rows, overlap.pairs), "eval")


def _given(job: ConfigJob) -> dict[str, Any]:
    return {key: value for schema in job.schemas for key, value in typed_values(job.config, schema).items()}


def _model_options(model_args: Any, given: dict[str, Any], extra: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "revision": model_args.model_revision,
        "trust_remote_code": given.get("trust_remote_code", False),
        "attn_implementation": model_args.attn_implementation,
        "dtype": model_args.dtype,
        **(extra or {}),
    }


def _require_template(source: str, config: Config) -> None:
    """TRL takes a template file that does not exist for the name of a model."""
    if source.endswith((".jinja", ".j2")) and not Path(source).exists():
        key = "chat_template_path"
        raise wrong_value(key, config.where(key), f"{key} {source!r} {absent(source)}", "Correct the path")


def _for_processes(job: ConfigJob) -> Any:
    """The arguments of a trainer that generates. The global batch must be a multiple of `num_generations`."""

    def load(processes: int) -> Any:
        with with_world_size(processes):
            return load_arguments(job, job.schemas[2], "TRL")

    try:
        return load(job.processes or 1)
    except Refused as refusal:
        for count in () if job.processes or job.config.value("use_cpu") else _USUAL_PROCESSES:
            with suppress(Refused):
                args, fix = load(count), "Set num_processes, pass --accelerate-config, or change those settings"
                problem = (
                    f"This config needs {count} processes or a multiple of that. With one process, {refusal.message}"
                )
                if job.reporter:
                    job.reporter.emit(replace(refusal.fact, problem=problem, fix=fix, severity="warning"))
                return args
        raise


def _wanted_columns(method: str, script: Any, args: Any) -> list[tuple[str, ...]]:
    if custom_reward_names(getattr(script, "reward_funcs", None)):
        return []  # A custom script may build the prompts.
    return [(args.dataset_text_field,), *_COLUMNS[method]] if method == "SFT" else _COLUMNS[method]


def _prepare_for_prompts(job: ConfigJob, parts: dict[str, Any]) -> None:
    if job.collator:
        raise BadInput("usage", "--collator cannot be used with a trainer that generates its batches")
    if "prompt" not in next(iter(parts["train_dataset"])):
        message = (
            "this config needs your custom script: the dataset has no column 'prompt', and the rewards are not TRL's"
        )
        raise BadInput(
            "data", f"{message}. Check the script with: trainguard check SCRIPT.py ARGS", str(job.config.path)
        )
    tokenizer = getattr(parts["processing_class"], "tokenizer", parts["processing_class"])
    tokenizer.padding_side = tokenizer.truncation_side = "left"


def _model(loader: ModelLoader, *, scores: bool) -> Any:
    model_config = loader.config()
    if not scores:
        return loader.model(weightless.trl_auto_class(model_config), model_config)
    model_config.num_labels = 1
    return loader.model(transformers.AutoModelForSequenceClassification, model_config)


def _load_splits(
    job: ConfigJob, script: Any, mixture: Any, args: Any, wanted: list[tuple[str, ...]]
) -> tuple[dict[str, Any], list[Path]]:
    """The `train` rows, the `eval` rows if the run evaluates, and the local files that they come from."""
    config, reporter = job.config, job.reporter
    where = config.where("datasets" if mixture.datasets else "dataset_name")
    names = {"train": script.dataset_train_split}
    if args.eval_strategy != "no":
        names["eval"] = script.dataset_test_split
    files: Files = {}
    if mixture.datasets:
        if not all(isinstance(getattr(part, "path", None), str) for part in mixture.datasets):
            message = "each entry of datasets must be a mapping with a path, such as `- path: json`"
            raise config.error(message, "datasets")
        if job.source.rows and (mixture.test_split_size or 0) >= 1:
            job.source.rows += int(mixture.test_split_size)
        paths = [path for part in mixture.datasets for path in _inspect_part(job, part, mixture, wanted, where)]
        loader = loading_with(job.source.load)
        with as_bad_input("data", "cannot load the mixture", where), no_download_count(), loader:
            loaded = trl.get_dataset(mixture)
    elif script.dataset_name:
        if script.dataset_name.startswith((".", "/")) and not Path(script.dataset_name).exists():
            raise BadInput("data", f"dataset_name {script.dataset_name!r} {absent(script.dataset_name)}", where)
        files = local_files(script.dataset_name, None)
        paths = [path for name in names.values() for path in files.get(name, ())]
        options = {"name": script.dataset_config, "streaming": script.dataset_streaming}
        job.source.splits = set(names.values())
        loaded = load_data(job, script.dataset_name, files, where, **options)
    else:
        raise config.error("the config has no training data: set dataset_name or datasets", "dataset_name")

    splits = {}
    for split, name in names.items():
        key = "dataset_train_split" if split == "train" else "dataset_test_split"
        fix = f"Set {'test_split_size' if mixture.datasets and split == 'eval' else key}"
        place = config.where(key, "eval_strategy" if split == "eval" else "dataset_name")
        rows = splits[split] = pick_split(loaded, name, key, place, fix, evaluates=split == "eval")
        if isinstance(rows, Sized) and len(rows) == 0:
            raise EmptySplit(f"{name!r} has no rows", split, where)
        if not mixture.datasets:
            inspect_loaded(reporter, rows, files, name, wanted)
    return splits, paths


def _inspect_part(job: ConfigJob, part: Any, mixture: Any, wanted: list[tuple[str, ...]], where: str) -> list[Path]:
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
