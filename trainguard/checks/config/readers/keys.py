"""Checks each key and value of a config against the dataclasses that will read it."""

import dataclasses
import difflib
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from textwrap import shorten
from typing import Any, TypeVar

from trainguard.checks.config.facts import ConfigValues, KeyProblem, WrongValue
from trainguard.checks.config.readers.read import Config, Entry
from trainguard.checks.config.readers.types import declared_fields, typed
from trainguard.compat import config_keys
from trainguard.core.findings import skip
from trainguard.engine.bad_input import BadInput
from trainguard.engine.reporter import Reporter

T = TypeVar("T")

# This allows one or two typos in a key of ordinary length. Below it, different settings begin to match each other.
MIN_TYPO_SIMILARITY = 0.85
# No real config has this many keys. The limit keeps the check fast on a file that is not a config at all.
_MAX_REPORTED_KEYS = 200
_SHORTHAND = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "model_name": "model_name_or_path",
    "lora_rank": "lora_r",
}
_INTERVALS = {"logging_steps": "logging_strategy", "eval_steps": "eval_strategy", "save_steps": "save_strategy"}


def check_keys(
    config: Config,
    schemas: Sequence[type],
    reporter: Reporter,
    *,
    reader: str,
    passed_on: Collection[str] = (),
    has_custom_script: bool = False,
) -> ConfigValues:
    """Report the bad entries, and return the rest with the defaults. Keys in `passed_on` belong to another program."""
    fields = {field.name: field for schema in schemas for field in declared_fields(schema) if field.init}
    values = {name: _default(field) for name, field in fields.items()}
    places = {}
    emit_repeats(config, reporter)
    unknown = []
    for key, entry in config.entries.items():
        if key == "env" and not isinstance(entry.value, dict):
            reporter.emit(
                WrongValue(
                    key,
                    entry.where,
                    "env must be a mapping",
                    "Write one indented NAME: value line for each variable under env",
                )
            )
        elif key in fields:
            value = _value(entry, fields[key])
            if isinstance(value, WrongValue):
                reporter.emit(value)
                continue
            values[key], places[key] = values[key] if value is None else value, entry.where
            if advice := _deprecation(key, schemas):
                reporter.emit(KeyProblem(key, entry.where, "deprecated", reader, advice=advice))
        elif key != "env" and key not in passed_on:
            unknown.append(key)
    for key in capped(unknown, config, reporter):
        problem = unread_key(key, config.where(key), fields, reader)
        if has_custom_script and _belongs_to_custom_script(problem, config):
            problem = KeyProblem(key, problem.where, "own", reader)
        reporter.emit(problem)
    for wrong in list(_intervals(ConfigValues(values, places))):
        reporter.emit(wrong)
        values[wrong.key] = _default(fields[wrong.key])
        del places[wrong.key]
    reporter.checked(KeyProblem, WrongValue)
    return ConfigValues(values, places)


def _belongs_to_custom_script(problem: KeyProblem, config: Config) -> bool:
    """A custom script adds keys. One that resembles a known key is not a typo if the config has that key too."""
    if problem.kind == "misspelt":
        return problem.other in config.entries
    return problem.kind == "unknown" or problem.key in config_keys.KEPT_BY_SCRIPTS


def emit_repeats(config: Config, reporter: Reporter) -> None:
    for key, where in capped(config.shadowed, config, reporter):
        reporter.emit(KeyProblem(key, where, "repeated", "the parser", config.places.get(key, str(config.path))))


def capped(keys: list[T], config: Config, reporter: Reporter) -> list[T]:
    """The keys that get a finding each. The report says how many more there are."""
    if len(keys) > _MAX_REPORTED_KEYS and reporter.wants(KeyProblem):
        reason = f"{config.path}: {len(keys) - _MAX_REPORTED_KEYS:,} further unknown or duplicate keys are not listed"
        skip(reporter.report, "config", reason, incomplete=True)
    return keys[:_MAX_REPORTED_KEYS]


def _deprecation(key: str, schemas: Sequence[type]) -> str:
    """The key's help, if it says that the key is deprecated. A subclass may have reworded it."""
    bases = [base for schema in schemas for base in schema.__mro__ if dataclasses.is_dataclass(base)]
    helps = (field.metadata.get("help", "") for base in bases for field in declared_fields(base) if field.name == key)
    return next(
        (shorten(text, 200, placeholder=" ...") for text in helps if re.match(r"\W*deprecated", text, re.IGNORECASE)),
        "",
    )


def _default(field: dataclasses.Field[Any]) -> Any:
    default = None if field.default is dataclasses.MISSING else field.default
    return default.value if isinstance(default, Enum) else default


def unread_key(key: str, where: str, known: Collection[str], reader: str) -> KeyProblem:
    plain = re.sub(r"[\W_]+", "_", key[:100].lower()).strip("_")
    new, advice = config_keys.RENAMED.get(plain, ("", ""))
    if (meant := plain if plain in known else _SHORTHAND.get(plain, "")) in known:
        return KeyProblem(key, where, "misspelt", reader, meant)
    if new in known:
        return KeyProblem(key, where, "renamed", reader, new, advice)
    if plain in config_keys.REMOVED:
        return KeyProblem(key, where, "removed", reader, advice=config_keys.REMOVED[plain])
    nearest = next(iter(difflib.get_close_matches(plain, known, n=1)), "")
    return KeyProblem(key, where, "misspelt" if nearest and is_typo(plain, nearest) else "unknown", reader, nearest)


def is_typo(name: str, known: str) -> bool:
    """A name with an extra word is a different name, not a typo."""
    is_close = difflib.SequenceMatcher(None, name, known).ratio() >= MIN_TYPO_SIMILARITY or sorted(name) == sorted(
        known
    )
    return is_close and not Counter(known.split("_")) < Counter(name.split("_"))


def _value(entry: Entry, field: dataclasses.Field[Any]) -> Any:
    """The value as the trainer gets it, or a `WrongValue`."""
    key = field.name
    if entry.value is None:
        return None
    if entry.curly:
        problem = f"{key} has curly quotes, which become part of its value: {reprlib.repr(entry.curly)}"
        return WrongValue(key, entry.where, problem, 'Replace them with straight quotes ("), or remove them')
    try:
        value = typed(key, entry, field.type)
    except BadInput as refusal:
        kinds = getattr(field.type, "__args__", (field.type,))
        choices = [member.value for kind in kinds if isinstance(kind, type(Enum)) for member in kind]
        return WrongValue(key, entry.where, refusal.message, _fix_for_value(key, entry.value, choices))
    choices = config_keys.trackers() if key == "report_to" else list(field.metadata.get("choices") or ())
    for item in value if isinstance(value, list) else [value]:
        if choices and item not in choices and (key, str(item)) not in config_keys.UNLISTED_VALUES:
            problem = f"{key} must be one of {', '.join(map(str, choices))}, not {reprlib.repr(item)}"
            return WrongValue(key, entry.where, problem, _fix_for_value(key, item, choices))
    return value


def _fix_for_value(key: str, value: Any, choices: list[Any]) -> str:
    if (new := config_keys.RENAMED_VALUES.get((key, str(value)))) in choices:
        return f"Set {key}: {new}, which is the new name of this value"
    nearest = difflib.get_close_matches(str(value)[:100].lower(), list(map(str, choices)), n=1)
    return f"Set {key}: {nearest[0]}" if nearest else f"Correct the value, or remove {key} to use the default"


def _intervals(given: ConfigValues) -> Iterator[WrongValue]:
    for key, strategy in _INTERVALS.items():
        value, where = given[key], given.where(key)
        if where and given[strategy] == "steps" and isinstance(value, int | float):
            if value > 1 and value % 1:
                problem = f"{key} must be a whole number, or a ratio of the run below 1, not {value}"
                yield WrongValue(key, where, problem, f"Round {key} to a whole number")
            elif value == 0 and key == "logging_steps":
                yield WrongValue(key, where, f"{key} must not be 0", "Set logging_strategy: no to turn logging off")
