"""Gives a config's values the types of a dataclass's fields, as a command-line parser would."""

import copy
import dataclasses
import difflib
import inspect
import math
import reprlib
import types
import typing
from collections.abc import Iterable
from enum import Enum
from typing import Any

from trainguard.preflight.config_files.read import Config, Entry
from trainguard.preflight.errors import BadInput

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


def field_names(schema: type) -> set[str]:
    return {field.name for field in dataclasses.fields(schema) if field.init}


def declared_fields(schema: type) -> list[dataclasses.Field[Any]]:
    """The fields with their types as written. `HfArgumentParser` narrows `field.type` in place, for good."""
    written = {
        name: kind for owner in reversed(schema.__mro__) for name, kind in inspect.get_annotations(owner).items()
    }
    fields = [copy.copy(field) for field in dataclasses.fields(schema)]
    for field in fields:
        if not isinstance(kind := written.get(field.name, field.type), str):
            field.type = kind
    return fields


def typed_values(config: Config, schema: type) -> dict[str, Any]:
    """The config's values for the fields of `schema`. A null leaves the field at its default."""
    return {
        field.name: typed(field.name, entry, field.type)
        for field in declared_fields(schema)
        if field.init and (entry := config.entries.get(field.name)) and entry.value is not None
    }


def unread_keys(config: Config, known: Iterable[str]) -> list[str]:
    """A sentence for each entry that has no effect on the run."""
    known = sorted(known)
    reasons = [f"{entry.where}: {key!r} is given again later, and the last one wins" for key, entry in config.shadowed]
    for key, entry in config.entries.items():
        if key not in known:
            nearest = difflib.get_close_matches(key[:100].lower(), known, n=1, cutoff=0)[0]
            reasons.append(
                f"{entry.where}: unknown key {key[:100]!r} is not read; the nearest known key is {nearest!r}"
            )
    return reasons


def typed(key: str, entry: Entry, annotation: Any) -> Any:
    """Raises `BadInput` for a value that cannot have the type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    kinds = [typing.get_origin(member) or member for member in members if member is not type(None)]
    value = entry.value
    text = str(value) if entry.spelling is None else entry.spelling

    if float in kinds and isinstance(number := _scalar(float, value, text), float) and math.isnan(number):
        raise _wrong(key, entry, _KINDS[float])
    choices = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Enum)), None)
    if choices and list not in kinds:
        allowed = [choice.value for choice in choices]
        if (chosen := "no" if value is False else text) in allowed:
            return chosen
        raise _wrong(key, entry, f"one of {', '.join(allowed)}")
    # Trainer takes more than its annotations say for these, such as `fsdp: true`, and validates them itself.
    if type(value) in kinds or not all(kind in _KINDS for kind in kinds) or key == "fsdp":
        return value
    if not isinstance(value, list | dict):
        for kind in (bool, int, float, str, list):
            if kind in kinds and (converted := _scalar(kind, value, text)) is not None:
                return converted
    raise _wrong(key, entry, " or ".join(_KINDS[kind] for kind in kinds))


def _scalar(kind: type, value: Any, text: str) -> Any:
    if kind is bool:
        return _TRUTH.get(text.lower())
    if kind is list:
        return [text]
    if kind is float and type(value) in (int, float):
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    try:
        return kind(text)
    except ValueError:
        return None


def _wrong(key: str, entry: Entry, wanted: str) -> BadInput:
    return BadInput("config", f"{key} must be {wanted}, not {reprlib.repr(entry.spelling or entry.value)}", entry.where)
