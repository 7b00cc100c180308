"""Converts a config's values to the types of a dataclass's fields, and checks their ranges."""

import copy
import dataclasses
import inspect
import math
import reprlib
import types
import typing
from enum import Enum
from typing import Any

from trainguard.checks.config.readers.read import Config, Entry
from trainguard.engine.bad_input import BadInput

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}
_COUNTS = (
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps block_size max_seq_length "
    "max_length max_source_length max_target_length max_train_samples max_eval_samples preprocessing_num_workers "
    "val_max_target_length num_beams lora_r torch_empty_cache_steps"
)
_LENGTH_LIMITS = ("max_length", "max_prompt_length", "max_completion_length")
_NON_NEGATIVE = "learning_rate weight_decay adam_epsilon warmup_steps dataloader_num_workers"
_RATIOS = "warmup_ratio lora_dropout mlm_probability label_smoothing_factor"
_RANGES: dict[str, tuple[float, float, str]] = {
    **dict.fromkeys(_COUNTS.split(), (1, math.inf, "at least 1")),
    **dict.fromkeys(_NON_NEGATIVE.split(), (0, math.inf, "at least 0")),
    **dict.fromkeys(_RATIOS.split(), (0, 1, "from 0 to 1")),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), (0, math.nextafter(1, 0), "at least 0 and below 1")),
    "validation_split_percentage": (0, 99, "from 0 to 99"),
    "seed": (0, 2**32 - 1, "from 0 to 2**32 - 1"),
}


def declared_fields(schema: type) -> list[dataclasses.Field[Any]]:
    """The fields with their types as written. `HfArgumentParser` narrows `field.type` in place, permanently."""
    written = {
        name: kind for owner in reversed(schema.__mro__) for name, kind in inspect.get_annotations(owner).items()
    }
    fields = [copy.copy(field) for field in dataclasses.fields(schema)]
    for field in fields:
        if not isinstance(kind := written.get(field.name, field.type), str):
            field.type = kind
    return fields


def typed_values(config: Config, schema: type) -> dict[str, Any]:
    """The config's values for the fields of `schema`, as copies that it may modify.

    A null leaves the default, except that it removes a length limit.
    """
    values = {}
    for field in declared_fields(schema):
        if field.init and (entry := config.entries.get(field.name)):
            if entry.value is not None:
                values[field.name] = copy.deepcopy(typed(field.name, entry, field.type))
            elif field.name in _LENGTH_LIMITS and not entry.is_reset:
                values[field.name] = None
    return values


def typed(key: str, entry: Entry, annotation: Any) -> Any:
    """Raises `BadInput` for a value that cannot have the type, or is out of the key's range."""
    value = _converted(key, entry, annotation)
    if key in _RANGES and isinstance(value, int | float):
        lowest, highest, wanted = _RANGES[key]
        if not lowest <= value <= highest:
            raise BadInput("config", f"{key} must be {wanted}, not {value}", entry.where)
    return value


def _converted(key: str, entry: Entry, annotation: Any) -> Any:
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
    # Trainer accepts more than the annotations allow for these, such as `fsdp: true`, and validates them itself.
    if type(value) in kinds or not all(kind in _KINDS for kind in kinds) or key == "fsdp":
        return value
    if not isinstance(value, list | dict):
        for kind in (bool, int, float, str, list):
            if kind in kinds and (converted := _scalar(kind, value, text)) is not None:
                return converted
    raise _wrong(key, entry, " or ".join(_KINDS[kind] for kind in kinds))


def _scalar(kind: type, value: Any, text: str) -> Any:
    if kind is bool:
        return _BOOLEANS.get(text.lower())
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
