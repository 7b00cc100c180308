"""Which program trains a config."""

import os
import sys
from typing import Literal, NamedTuple

from trainguard.checks.config.readers.read import Config
from trainguard.preflight.dialects import Dialect
from trainguard.preflight.dialects.detect import choose

_LAUNCHES = ("accelerate_config", "config_file", "num_processes", "num_machines")


class Program(NamedTuple):
    kind: Literal["command", "module", "script"]
    """A command runs as a child, and the others in this process."""
    target: str
    arguments: list[str]


def program_for(config: Config, dialect_name: str | None, arguments: list[str]) -> Program:
    """Uses the launcher that the config asks for, unless a launcher has already started this process."""
    dialect, path = choose(config, dialect_name)[0], str(config.path)
    is_launched = "LOCAL_RANK" in os.environ
    if isinstance(dialect, Dialect):
        if dialect.is_trl and not is_launched and any(config.value(key) for key in _LAUNCHES):
            return Program("command", *_first_and_rest([*dialect.name.split("-"), "--config", path, *arguments]))
        return Program("module", "trainguard.training.train_config", [path, "--dialect", dialect.name, *arguments])
    dialect.require_installed(config)
    values = {key: entry.value for key, entry in config.entries.items()}
    if is_launched:
        return Program("module", *_first_and_rest([*dialect.one_process(path, values), *arguments]))
    return Program("command", sys.executable, ["-m", *dialect.command(path, values), *arguments])


def _first_and_rest(words: list[str]) -> tuple[str, list[str]]:
    return words[0], words[1:]
