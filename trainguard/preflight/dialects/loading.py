"""Loads a job's arguments, model, tokenizer and splits, in the same way for every dialect."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from trainguard.checks.config.readers.types import typed_values
from trainguard.checks.data.readers.files.loading import Files, diagnosing, local_files
from trainguard.compat.datasets_ import means_no_rows, no_download_count
from trainguard.compat.transformers_ import weightless
from trainguard.compat.weight_files import holds_weights
from trainguard.engine.bad_input import BadInput, EmptySplit, Reported, as_bad_input
from trainguard.preflight.dialects import ConfigJob
from trainguard.preflight.dialects.keys import LOADERS, ScriptKeys, require_data, require_model_path
from trainguard.preflight.dialects.refusal import as_known_refusal, as_refusal, conflict
from trainguard.preflight.user_collator import make_collator

Columns = dict[str, list[Any]]

_HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "token", "subfolder", "local_files_only")
_NEEDS_MACHINE = ("quantization_config", "device_map", "use_kernels", "tp_plan", "max_memory")
_EVALUATION = ("eval_strategy", "do_eval", "eval_on_start", "load_best_model_at_end", "metric_for_best_model")
_RESUME = "resume_from_checkpoint"
_NO_GPU = "this machine has no GPU that torch can use. To train on the CPU, add `use_cpu: true` to the config"
_NOT_IN_MODEL_CONFIG = (*_HUB_OPTIONS, *_NEEDS_MACHINE, "dtype", "torch_dtype", "attn_implementation")


def load_arguments(job: ConfigJob, schema: type, reader: str = "Trainer") -> Any:
    values = typed_values(job.config, schema)
    # The parsers of TRL and Transformers pass a file's `true` on unchanged. On a command line it is a folder name.
    if _RESUME in values and isinstance(resume := job.config.value(_RESUME), bool):
        is_option = job.config.where(_RESUME).startswith("--set")
        values[_RESUME] = values[_RESUME] if is_option and resume else resume
    with as_refusal(f"{reader} rejects these arguments", job.config, job.disabled):
        if job.scratch and issubclass(schema, transformers.TrainingArguments):
            values, disabled = weightless.arguments(values, job.scratch)
            values["bf16"] = False  # TRL turns it on by default.
            job.disabled += [key for key in disabled if key not in job.disabled]
            if "use_vllm" in disabled:  # Validating the vLLM settings does not need vLLM.
                schema(**values, use_vllm=True)
        try:
            return schema(**values)
        except ValueError as error:
            if _is_for_lack_of_a_gpu(error, schema, values):
                raise BadInput("config", _NO_GPU, str(job.config.path)) from error
            raise


def _is_for_lack_of_a_gpu(error: ValueError, schema: type, values: dict[str, Any]) -> bool:
    """Whether torch finds no GPU, and `use_cpu` makes this error go away."""
    if not issubclass(schema, transformers.TrainingArguments) or values.get("use_cpu"):
        return False
    if torch.cuda.is_available() or torch.xpu.is_available() or torch.backends.mps.is_available():
        return False
    try:
        schema(**values | {"use_cpu": True})
    except Exception as other:
        return str(other) != str(error)
    return True


def pad_multiple(job: ConfigJob) -> int | None:
    """The scripts pad to a multiple of 8 under fp16. This reads the config, since a check turns fp16 off."""
    return 8 if typed_values(job.config, transformers.TrainingArguments).get("fp16") else None


def make_trainer(
    job: ConfigJob, args: Any, model: Any, tokenizer: Any, collator: Any, rows: dict[str, Any], compute_metrics: Any
) -> Any:
    """The user's collator, if there is one, replaces the script's `collator`."""
    kind = transformers.Seq2SeqTrainer if type(args) is transformers.Seq2SeqTrainingArguments else transformers.Trainer
    with as_refusal("Trainer rejects this job", job.config, job.disabled):
        return (weightless.for_checking(kind) if job.scratch else kind)(
            model=model,
            args=args,
            train_dataset=rows["train"],
            eval_dataset=rows.get("validation"),
            processing_class=tokenizer,
            compute_metrics=compute_metrics,
            data_collator=make_collator(job.collator, tokenizer) if job.collator else collator,
        )


class ModelLoader:
    """Loads the config, tokenizer and model. `options` are what the job's script passes to `from_pretrained`."""

    def __init__(self, job: ConfigJob, name: str | None, options: dict[str, Any]) -> None:
        self._job, self._name, self._options = job, name, dict(options)
        self._hub = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        self.where = job.config.where("config_name", "model_name_or_path", "model_type")
        folder = Path(name or "")
        self.has_weights = bool(name) and (not folder.is_dir() or any(map(holds_weights, folder.iterdir())))
        if job.scratch:
            if weightless.needs_kernels(options.get("attn_implementation")):
                self._options["attn_implementation"] = None
                job.disabled.append("attn_implementation")
            job.disabled += [f"model_init_kwargs.{key}" for key in _NEEDS_MACHINE if options.get(key)]

    @classmethod
    def for_script(cls, job: ConfigJob, keys: ScriptKeys, **options: Any) -> "ModelLoader":
        hub = {name: getattr(keys, name) for name in ("cache_dir", "token", "trust_remote_code")}
        return cls(job, keys.model_name_or_path, {"revision": keys.model_revision, **hub, **options})

    def config(self, source: str | None = None) -> Any:
        source = str(source or self._name)
        if Path(source).is_dir() and not Path(source, self._hub.get("subfolder", ""), "config.json").is_file():
            raise BadInput("model", f"the model folder {source!r} has no config.json", self.where)
        settings = {key: value for key, value in self._options.items() if key not in _NOT_IN_MODEL_CONFIG}
        with as_bad_input("model", f"cannot load the model {source!r}", self.where):
            return transformers.AutoConfig.from_pretrained(source, **self._hub, **settings)

    def tokenizer(self, source: str | None = None, auto: Any = transformers.AutoTokenizer, **options: Any) -> Any:
        source, where = source or self._name, self._job.config.where("tokenizer_name", "model_name_or_path")
        has_key = issubclass(self._job.schemas[0], ScriptKeys)
        advice = " (set tokenizer_name to load it from elsewhere)" if has_key else ""
        with as_bad_input("model", f"cannot load a tokenizer from {source!r}{advice}", where):
            loaded = auto.from_pretrained(source, **options, **self._hub)
        tokenizer = getattr(loaded, "tokenizer", loaded)
        # Given a config.json alone, Transformers 5 creates a tokenizer with almost only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise BadInput("model", f"{source!r} has no tokenizer files{advice}", where)
        return loaded

    def model(self, auto: Any, model_config: Any, **loading: Any) -> Any:
        """A folder without weights gives random ones. `loading` goes only to `from_pretrained`."""
        where = self._job.config.where("model_name_or_path", "config_name", "model_type")
        options = {key: value for key, value in self._options.items() if key == "attn_implementation"}
        trusted = self._options["trust_remote_code"]
        with (
            as_bad_input("model", "cannot build the model", where),
            as_known_refusal("Transformers rejects this model", self._job.config),
            weightless.remote_code_from(self._hub),
        ):
            options["dtype"] = weightless.dtype_for(self._options.get("dtype"), model_config)
            if self._job.weights and self.has_weights:
                return auto.from_pretrained(self._name, config=model_config, **options, **loading, **self._hub)
            build = auto.from_config if self._job.weights else partial(weightless.model, auto)
            built = build(model_config, trust_remote_code=trusted, **options)
            if self._name:
                weightless.read_generation_config(built, self._name, self._hub)
            return built


def load_data(job: ConfigJob, path: str, files: Files, where: str, **options: Any) -> Any:
    """Calls `load_dataset(path, **options)`, and explains a failure from the local `files` that the call reads."""
    source = options.get("data_files") or path
    if isinstance(source, dict):
        source = " or ".join(map(str, source.values()))
    split = "validation" if list(files) == ["validation"] else "train"
    with as_bad_input("data", f"cannot load the data {source!r}", where):
        try:
            with diagnosing(job.reporter, files), no_download_count():
                loaded = job.source.load(path, **options)
                if options.get("streaming"):  # A stream fails only once it is read.
                    next(iter(loaded.get("train", ()) if isinstance(loaded, dict) else loaded), None)
            return loaded
        except Exception as error:
            if not isinstance(error, BadInput) and means_no_rows(error):
                raise EmptySplit(f"{source} has no rows", split, where) from error
            raise


def pick_split(loaded: dict[str, Any], name: str, key: str, where: str, fix: str, *, evaluates: bool = False) -> Any:
    """`key` is the setting that asks for the split. If the run only `evaluates` on it, a check can go on without."""
    if name not in loaded:
        problem = f"Missing split {name!r}: the dataset has only {', '.join(map(str, loaded))}"
        raise conflict(key, where, problem, fix, _EVALUATION if evaluates else ())
    return loaded[name]


def parts_of_script(job: ConfigJob, keys: ScriptKeys) -> dict[str, Callable[[], None]]:
    """Only local data files are read, as nothing large should be downloaded for a job that cannot run."""

    def load_model() -> None:
        if keys.model_name_or_path:
            require_model_path(keys.model_name_or_path, "model_name_or_path", job.config)
            loader = ModelLoader.for_script(job, keys)
            loader.config(keys.config_name)
            loader.tokenizer(keys.tokenizer_name, use_fast=keys.use_fast_tokenizer)

    def load_files() -> None:
        for split, file in keys.files.items():
            require_data(file, split, where := job.config.where(f"{split}_file"))
            if (files := local_files(None, {split: file})).get(split):
                options = {"data_files": {split: file}, "cache_dir": keys.cache_dir}
                with suppress(Reported):
                    load_data(job, LOADERS[Path(file).suffix.lower()], files, where, **options)

    return {"model": load_model, "data": load_files}


def texts(batch: Columns, column: str) -> list[str]:
    for text in batch[column]:
        if not isinstance(text, str):
            raise ValueError(f"a row has {text!r:.60} in the column {column!r}, which is not text")
    return batch[column]
