"""`Results` as JSON types and back, for the parts of a report and for the record."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from math import isfinite
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from trainguard.core.results.log import Results

_MAX_INTEGER = 2**63


def stored(value: Any) -> Any:
    """`Results`, or a part of them, in strict JSON types."""
    if isinstance(value, float):
        return value if isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [stored(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): stored(item) for key, item in value.items()}
    return {name: stored(item) for name, item in vars(value).items()} if is_dataclass(value) else value


def restored(document: Any) -> Results:
    """Unknown fields are ignored. Raises ValueError for anything that `stored` cannot have written."""
    try:
        return _read(Results, document)
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"the results are damaged: {error}") from None


@cache
def _types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(kind)}


def _read(kind: Any, value: Any) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for option in inner:
            if type(value) is option:
                return _read(option, value)
        for option in inner:
            try:
                return _read(option, value)
            except TypeError:
                continue
    elif origin in (list, tuple) and isinstance(value, list):
        return origin(_read(inner[0], item) for item in value)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        return {inner[0](key): _read(inner[1], item) for key, item in value.items()}
    elif hasattr(kind, "__dataclass_fields__") and isinstance(value, dict):
        known = {name: _read(each, value[name]) for name, each in _types(kind).items() if name in value}
        return kind(**known)
    elif kind is float and (type(value) in (int, float) or value in ("nan", "inf", "-inf")):
        return float(value)
    elif (origin is Literal and value in inner) or (
        type(value) is kind and (kind is not int or abs(value) < _MAX_INTEGER)
    ):
        return value
    raise TypeError(f"unexpected {type(value).__name__}")
