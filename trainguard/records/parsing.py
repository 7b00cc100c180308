"""Converts dataclasses to JSON values and back. Reading checks each type, and ignores fields that it does not know."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

Arrays = dict[str, np.ndarray]
_Parser = Callable[[Any, Arrays], Any]
T = TypeVar("T")

MAX_DEPTH = 16
"""Of a value whose type is not fixed, such as a setting."""
_MAX_INTEGER = 2**64


class Malformed(ValueError):
    def __init__(self, problem: str, *path: str) -> None:
        self.problem, self.path = problem, path
        super().__init__(f"{'.'.join(path) or 'its content'} {problem}")


def encoder(arrays: Arrays) -> Callable[[Any], Any]:
    """The `default` of `json.dumps`. An array is added to `arrays`, and its name there takes its place."""

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return name
        if isinstance(value, np.generic):
            return value.item()
        return vars(value) if is_dataclass(value) else str(value)

    return encode


def parse(kind: type[T], value: Any, arrays: Arrays) -> T:
    """Raises `Malformed`."""
    parsed: T = _parser(kind)(value, arrays)  # type: ignore[arg-type]
    return parsed


@cache
def _parser(kind: Any) -> _Parser:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (inner,) = (_parser(part) for part in parts if part is not NoneType)
        return lambda value, arrays: None if value is None else inner(value, arrays)
    if origin is Literal:
        return lambda value, _: value if value in parts else _fail("has an unknown value")
    if origin is list:
        item = _parser(parts[0])
        return lambda value, arrays: [item(each, arrays) for each in _of_type(value, list)]
    if origin is dict:
        item = _parser(parts[1])
        return lambda value, arrays: {key: item(each, arrays) for key, each in _of_type(value, dict).items()}
    if origin is tuple:
        return _tuple_parser([_parser(part) for part in parts])
    if is_dataclass(kind):
        return _dataclass_parser(kind)
    special: dict[Any, _Parser] = {Any: _any, float: _float, int: _integer, np.ndarray: _array}
    return special.get(kind, lambda value, _: _of_type(value, kind))


def _tuple_parser(items: list[_Parser]) -> _Parser:
    def parser(value: Any, arrays: Arrays) -> Any:
        if len(_of_type(value, list)) < len(items):
            _fail("has too few values")
        return tuple([item(each, arrays) for item, each in zip(items, value, strict=False)])

    return parser


def _dataclass_parser(kind: Any) -> _Parser:
    parsers = {name: _parser(hint) for name, hint in get_type_hints(kind).items()}
    needed = {each.name for each in fields(kind) if each.default is each.default_factory is MISSING}

    def parser(value: Any, arrays: Arrays) -> Any:
        for name in sorted(needed - _of_type(value, dict).keys()):
            raise Malformed("is missing", name)
        found = {}
        for name in parsers.keys() & value.keys():
            try:
                found[name] = parsers[name](value[name], arrays)
            except Malformed as error:
                raise Malformed(error.problem, name, *error.path) from None
        try:
            return kind(**found)
        except ValueError as error:
            raise Malformed(f"is inconsistent: {error}") from None

    return parser


def _of_type(value: Any, kind: type) -> Any:
    return value if type(value) is kind else _fail(f"has a value of type {type(value).__name__}, not {kind.__name__}")


def _integer(value: Any, _: Arrays) -> Any:
    return value if abs(_of_type(value, int)) <= _MAX_INTEGER else _fail("has a number that is too large")


def _float(value: Any, arrays: Arrays) -> Any:
    return float(_integer(value, arrays)) if type(value) is int else _of_type(value, float)


def _array(value: Any, arrays: Arrays) -> Any:
    return arrays[value] if _of_type(value, str) in arrays else _fail("names a tensor that is not in the file")


def _any(value: Any, _: Arrays) -> Any:
    level = [value]
    for _depth in range(MAX_DEPTH):
        nested = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [item for each in nested for item in each]):
            return value
    return _fail("is nested too deeply")


def _fail(problem: str) -> Any:
    raise Malformed(problem)
