"""Finds the training configs among files and in folders."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainguard.checks.config.readers.read import Config, read_config
from trainguard.core.silences import MAX_BYTES
from trainguard.engine.bad_input import BadInput
from trainguard.preflight.dialects.foreign import names
from trainguard.preflight.frameworks import FRAMEWORKS

SUFFIXES = (".yaml", ".yml", ".json")
_SOURCES = names(
    "model_name_or_path base_model config_name dataset_name datasets dataset dataset_mixer dataset_mixture train_file "
    "task_name"
)
_TRAINING = _SOURCES | names(
    "output_dir learning_rate num_train_epochs num_epochs max_steps per_device_train_batch_size micro_batch_size "
    "do_train gradient_accumulation_steps block_size max_length use_peft"
)
_NOT_THE_PROJECTS = ("node_modules", "site-packages", "__pycache__")


class Found(NamedTuple):
    configs: list[str]
    passed_over: int


def find_configs(targets: Iterable[str], *, only_configs: bool) -> Found:
    """A file that is named counts as a config, unless `only_configs` is set. Each is listed once."""
    files: dict[str, tuple[str, bool]] = {}
    for target in targets:
        is_folder = os.path.isdir(target)  # noqa: PTH112 (Path.is_dir can raise)
        for path in _files_in(target) if is_folder else [target]:
            is_named = not (is_folder or only_configs)
            if is_named or os.path.realpath(path) not in files:
                files[os.path.realpath(path)] = path, is_named
    configs = [path for path, is_named in files.values() if is_named or _is_training_config(Path(path))]
    return Found(configs, len(files) - len(configs))


def is_for_a_framework(path: str) -> bool:
    with suppress(BadInput):
        return _is_recognised(read_config(Path(path)))
    return False


def _is_recognised(config: Config) -> bool:
    return any(framework.recognises(config) for framework in FRAMEWORKS.values())


def _files_in(folder: str) -> Iterator[str]:
    """Hidden folders and virtual environments are left out."""
    for parent, folders, files in os.walk(folder):
        kept = (name for name in folders if not name.startswith(".") and name not in _NOT_THE_PROJECTS)
        folders[:] = sorted(name for name in kept if not Path(parent, name, "pyvenv.cfg").exists())
        yield from (str(Path(parent, name)) for name in sorted(files) if name.lower().endswith(SUFFIXES))


def _is_training_config(path: Path) -> bool:
    """One that cannot be parsed is told by the keys that begin its lines, so that it is reported."""
    if not path.is_file():
        return False
    try:
        config = read_config(path)
        if _is_recognised(config):
            return True
        keys = set(config.entries)
    except BadInput:
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
        except OSError:
            return True
        keys = set() if text.lstrip().startswith("[") else set(re.findall(r'(?m)^[\s{]{0,4}"?(\w+)"?\s*:', text))
    return "model_name_or_path" in keys or (not keys.isdisjoint(_SOURCES) and len(keys & _TRAINING) > 1)
