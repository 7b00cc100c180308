"""Loads the data as `trl sft` and `trl dpo` do."""

from collections.abc import Sized
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import trl

from trainguard.compat.datasets_ import load_dataset, means_no_rows, no_download_count
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.data_files import diagnosing, inspect_loaded, local_files
from trainguard.preflight.errors import BadInput, EmptySplit, as_bad_input
from trainguard.preflight.intake import Intake

Files = dict[str, list[Path]]
_NO_ROWS_FIX = "name data that has rows"


def load_splits(
    config: Config, script: Any, mixture: Any, args: Any, intake: Intake | None
) -> tuple[dict[str, Any], list[Path]]:
    """The `train` rows, the `eval` rows if the run evaluates, and the local files that they come from."""
    where = config.where("datasets" if mixture.datasets else "dataset_name")
    names = {"train": script.dataset_train_split}
    if args.eval_strategy != "no":
        names["eval"] = script.dataset_test_split
    wanted = _wanted_columns(args)
    files: Files = {}
    if mixture.datasets:
        if not all(isinstance(getattr(part, "path", None), str) for part in mixture.datasets):
            message = "each entry of datasets must be a mapping with a path, such as `- path: json`"
            raise BadInput("config", message, where)
        paths = [path for part in mixture.datasets for path in _inspect_part(part, mixture, wanted, where, intake)]
        with as_bad_input("data", "cannot load the mixture", where), no_download_count():
            loaded = trl.get_dataset(mixture)
    elif script.dataset_name:
        files = local_files(script.dataset_name, None)
        paths = [path for name in names.values() for path in files.get(name, ())]
        options = {"name": script.dataset_config, "streaming": script.dataset_streaming}
        loaded = _load(script.dataset_name, files, where, intake, **options)
    else:
        raise BadInput("config", "no training data is named: set dataset_name or datasets", where)

    for split, name in names.items():
        if name not in loaded:
            key = "dataset_train_split" if split == "train" else "dataset_test_split"
            fix = "test_split_size" if mixture.datasets and split == "eval" else key
            message = f"the data has no split {name!r}, only {', '.join(map(str, loaded))}: set {fix}"
            raise BadInput("data", message, config.where(key, "eval_strategy" if split == "eval" else "dataset_name"))
        if isinstance(loaded[name], Sized) and len(loaded[name]) == 0:
            raise EmptySplit(f"the data set is empty: {name!r} has no rows", where, split=split, fix=_NO_ROWS_FIX)
        if intake and not mixture.datasets:
            inspect_loaded(intake, loaded[name], files, name, wanted)
    return {split: loaded[name] for split, name in names.items()}, paths


def _inspect_part(
    part: Any, mixture: Any, wanted: list[tuple[str, ...]], where: str, intake: Intake | None
) -> list[Path]:
    """Load one dataset of a mixture alone, while its rows still match its lines. TRL then finds it in the cache."""
    if intake is None:
        return []
    with as_bad_input("data", f"cannot find the data {part.path!r}", where):
        files = {} if part.data_dir else local_files(part.path, part.data_files)
    options = {name: getattr(part, name) for name in ("name", "data_dir", "data_files", "split")}
    rows = _load(part.path, files, where, intake, streaming=mixture.streaming, **options)
    is_whole = part.split in files
    needed = [tuple(part.columns)] if part.columns else wanted
    optional = [column for column in part.columns or () if not any(column in group for group in wanted)]
    inspect_loaded(
        intake, rows, files if is_whole else {}, part.split if is_whole else "train", needed, nullable=optional
    )
    return [path for paths in files.values() for path in paths]


def _load(path: str, files: Files, where: str, intake: Intake | None, **options: Any) -> Any:
    with as_bad_input("data", f"cannot load the data {path!r}", where):
        try:
            with diagnosing(intake, files) if intake else nullcontext():
                return load_dataset(path, **options)
        except Exception as error:
            if not isinstance(error, BadInput) and means_no_rows(error):
                message = f"the data set is empty: {options.get('data_files') or path} has no rows"
                raise EmptySplit(message, where, split="train", fix=_NO_ROWS_FIX) from error
            raise


def _wanted_columns(args: Any) -> list[tuple[str, ...]]:
    if not hasattr(args, "dataset_text_field"):
        return [("chosen", "rejected")]
    return [(args.dataset_text_field,), ("messages",), ("prompt", "completion"), ("conversations",), ("input_ids",)]
