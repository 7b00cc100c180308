"""Reads the launch and DeepSpeed configs of a recipe, and computes its batch size and number of steps."""

import json
import math
import reprlib
from collections.abc import Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.checks.config.facts import ConfigValues, KeyProblem, Recipe, WrongValue
from trainguard.checks.config.readers.keys import capped, emit_repeats
from trainguard.checks.config.readers.read import Config, inline_json, read_config
from trainguard.checks.config.readers.sharding import read_sharding
from trainguard.compat import config_keys
from trainguard.core.findings import skip
from trainguard.engine.bad_input import BadInput
from trainguard.engine.reporter import Reporter
from trainguard.render.text import counted

_COUNTS = ("num_processes", "num_machines")
_LAUNCH = {"compute_environment", "distributed_type"}
_DEEPSPEED = {"zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping"}
RECIPE_KEYS = {"model_name_or_path", "base_model", "train_file", "dataset_name", "datasets"}


def is_deepspeed(config: Config) -> bool:
    sections = any(isinstance(config.value(key), dict) for key in ("fp16", "bf16"))
    return bool(sections or config.entries.keys() & _DEEPSPEED) and not config.entries.keys() & RECIPE_KEYS


def is_launch(config: Config) -> bool:
    return bool(config.entries.keys() & _LAUNCH) and not config.entries.keys() & RECIPE_KEYS


def read_recipe(
    config: Config, training: ConfigValues, path: Path | None, reporter: Reporter, *, launches: bool
) -> Recipe:
    """`path` is --accelerate-config. With `launches`, launcher keys in the training config count too."""
    inline = {key: entry for key, entry in config.entries.items() if launches and entry.value is not None}
    launch, deepspeed = Config(config.path), ConfigValues()
    named = inline.get("accelerate_config") or inline.get("config_file")
    if path and (file := _read(path, reporter, incomplete=True)):
        if is_deepspeed(file) and not is_launch(file):
            deepspeed = _values_of(file)
        elif is_launch(file):
            launch = file
        else:
            reason = (
                f"{path}: --accelerate-config needs an accelerate config (with distributed_type) or a DeepSpeed config"
            )
            skip(reporter.report, "config", reason, incomplete=True)
    elif named and not path:
        launch = _read(config_keys.trl_launch_file(str(named.value)), reporter, incomplete=False) or launch
    unknown = sorted(launch.entries.keys() - config_keys.launch_file_keys()) if launch.entries else []
    for key in capped(unknown, launch, reporter):
        reporter.emit(KeyProblem(key, launch.where(key), "refused", "accelerate"))
    launch.entries.update({key: inline[key] for key in (*_COUNTS, "mixed_precision") if key in inline})
    given = _launch_values(launch, reporter)

    source = training["deepspeed"]
    if not source and given["distributed_type"] == "DEEPSPEED":
        source = given["deepspeed_config.deepspeed_config_file"]
    if isinstance(source, str) and source.startswith("{"):
        try:
            source = inline_json(source, config.where("deepspeed"))
        except BadInput as refusal:
            source = None
            skip(reporter.report, "config", str(refusal), incomplete=True)
    if isinstance(source, dict):
        places = {key: config.places.get(f"deepspeed.{key}", config.where("deepspeed")) for key, _ in _flat(source)}
        deepspeed = ConfigValues(dict(_flat(source)), places)
    elif source and not deepspeed.values and (file := _read(Path(str(source)), reporter, incomplete=False)):
        deepspeed = _values_of(file)

    processes = 1 if given["distributed_type"] == "NO" and "num_processes" not in inline else given["num_processes"]
    each, machines = (str(inline[key].value) if key in inline else "" for key in ("nproc_per_node", "nnodes"))
    if each.isdecimal() and (machines or "1").isdecimal():
        processes = int(each) * int(machines or 1)
    recipe = Recipe(training, given, deepspeed, processes or None)
    return replace(recipe, sharding=read_sharding(recipe, reporter))


def step_size(recipe: Recipe, dataset: Any = None) -> str:
    """The effective batch size and, if the dataset or `max_steps` determines it, the number of optimizer steps."""
    given, processes = recipe.training, recipe.processes or 1
    batch, accumulation = given["per_device_train_batch_size"], given["gradient_accumulation_steps"]
    ranks = counted(processes, "process", "processes")
    parts = f"{batch} split over {ranks}" if _splits_batches(given) else f"{batch} per device x {ranks}"
    parts += f" x {counted(accumulation, 'accumulation step')}"
    text = f"effective batch size {_batch_rows(recipe) * accumulation:,} ({parts})"
    steps = step_count(recipe, dataset)
    return text if steps is None else f"{text}; {counted(steps, 'optimizer step')}"


def step_count(recipe: Recipe, dataset: Any) -> int | None:
    """Without launch settings, one process is assumed."""
    given, rows = recipe.training, _batch_rows(recipe)
    if given["max_steps"] > 0:
        return given["max_steps"]
    if not isinstance(dataset, Sized) or not math.isfinite(given["num_train_epochs"]):
        return None
    batches = len(dataset) // rows if given["dataloader_drop_last"] else math.ceil(len(dataset) / rows)
    if group := given["num_generations"]:  # Only full generation batches are used.
        size = given["generation_batch_size"] or rows * (
            given["steps_per_generation"] or given["gradient_accumulation_steps"]
        )
        batches = len(dataset) * group // size * (size // rows) * (given["num_iterations"] or 1)
    return math.ceil(given["num_train_epochs"] * max(math.ceil(batches / given["gradient_accumulation_steps"]), 1))


def _splits_batches(given: ConfigValues) -> bool:
    options = given["accelerator_config"]
    return isinstance(options, dict) and bool(options.get("split_batches"))


def _batch_rows(recipe: Recipe) -> int:
    """The rows that all processes together take for one forward pass."""
    batch = recipe.training["per_device_train_batch_size"]
    return batch if _splits_batches(recipe.training) else batch * (recipe.processes or 1)


def _read(path: Path, reporter: Reporter, *, incomplete: bool) -> Config | None:
    """A file that the recipe names may exist only on the cluster, so its absence need not make the check incomplete."""
    try:
        file = read_config(path)
    except BadInput as refusal:
        skip(reporter.report, "config", str(refusal), incomplete=incomplete or path.is_file())
        return None
    emit_repeats(file, reporter)
    return file


def _launch_values(file: Config, reporter: Reporter) -> ConfigValues:
    given = _values_of(file)
    values = dict(given.values)
    if values.get("mixed_precision") is False:  # YAML reads an unquoted `no` as false.
        values["mixed_precision"] = "no"
    for key in (*_COUNTS, "mixed_precision", "distributed_type"):
        if (value := values.get(key)) is None:
            continue
        if key in _COUNTS:
            wanted, valid = "a whole number above 0", str(value).isdecimal() and int(value) > 0
            values[key] = int(value) if valid else None
            valid |= value == -1  # accelerate's default.
        else:
            choices = config_keys.distributed_types() if key == "distributed_type" else ["no", "fp16", "bf16", "fp8"]
            wanted, valid = f"one of {', '.join(map(json.dumps, choices))}", value in choices
        if not valid:
            values[key] = None
            problem = f"{key} must be {wanted}, not {reprlib.repr(value)}"
            reporter.emit(WrongValue(key, given.places[key], problem, f"Correct the value of {key}"))
    return ConfigValues(values, given.places)


def _values_of(file: Config) -> ConfigValues:
    values = dict(_flat({key: entry.value for key, entry in file.entries.items()}))
    places = {key: file.where(key) if key in file.entries else file.places.get(key, str(file.path)) for key in values}
    return ConfigValues(values, places)


def _flat(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
