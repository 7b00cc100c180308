"""Reads which columns a reward function uses, and why a call of it has failed."""

import dis
import functools
import inspect
import re
from collections.abc import Collection, Iterator
from types import CodeType, TracebackType
from typing import Any, Literal

from torch import nn

from trainguard.checks.rewards.facts import RewardFailure, RewardFunction
from trainguard.compat import trl_rollouts
from trainguard.compat.ownership import is_user_defined
from trainguard.inspection.source import defined_at, describe, outside_torch, raised_at

_MISSING_ARGUMENTS = re.compile(r"missing \d+ required (?:positional|keyword-only) arguments?: (.*)")
_LIST_FOR_TEXT = re.compile(
    r"'list' object has no attribute|bytes-like object, got 'list'|(must be str|str.*), not list"
)
_TEXT_FOR_LIST = re.compile(r"string indices must be integers|'str' object has no attribute 'get'")


def read_functions(trainer: Any, columns: Collection[str]) -> Iterator[RewardFunction]:
    weights = trainer.reward_weights.tolist()
    for function, name, weight in zip(trainer.reward_funcs, trainer.reward_func_names, weights, strict=False):
        if isinstance(function, nn.Module):
            yield RewardFunction(name, weight, name)
            continue
        instructions = [each for code in _code_of(function) for each in dis.get_instructions(code)]
        arguments = [each.argval for each in instructions]
        values = [part for each in arguments for part in (each if type(each) is tuple else [each])]
        read = {value for value in values if isinstance(value, str)}
        yield RewardFunction(
            name,
            weight,
            defined_at(function) or name,
            tuple(column for column in columns if column in read and column != "prompt"),
        )


def _code_of(function: Any) -> Iterator[CodeType]:
    """Its code object, and those of its comprehensions and inner functions."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    waiting = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)]
    while waiting:
        if isinstance(code := waiting.pop(), CodeType):
            yield code
            waiting += code.co_consts


def read_failure(trainer: Any, error: BaseException) -> RewardFailure | None:
    """None if the exception does not come from the call of a reward function."""
    if (call := trl_rollouts.failing_call(error)) is None:
        return None
    index, rows, completions = call
    function, columns, text = trainer.reward_funcs[index], tuple(rows[0]), str(error)
    *_, last = outside_torch(error.__traceback__)
    raised_by_trainer = last.tb_frame.f_globals.get("__name__", "").startswith("trl.trainer.")
    missing: list[str] = []
    if raised_by_trainer and isinstance(error, TypeError) and (absent := _MISSING_ARGUMENTS.search(text)):
        missing = re.findall(r"'(\w+)'", absent[1])
    elif isinstance(error, KeyError) and _is_keyword(error, last):
        missing = [error.args[0]]
    gets_messages = isinstance(completions[0], list)
    return RewardFailure(
        name=trainer.reward_func_names[index] or type(function).__name__,
        error=describe(error),
        location=defined_at(function) if raised_by_trainer else raised_at(error, prefer_user_code=True),
        missing=tuple(missing),
        columns=columns,
        source=_source(function, raised_by_trainer=raised_by_trainer),
        gets_messages=gets_messages,
        wrong_form=bool((_LIST_FOR_TEXT if gets_messages else _TEXT_FOR_LIST).search(text)),
    )


def _source(function: Any, *, raised_by_trainer: bool) -> Literal["function", "result", "model", "library"]:
    if isinstance(function, nn.Module):
        return "model"
    if raised_by_trainer:
        return "result"
    return "function" if is_user_defined(function) else "library"


def _is_keyword(error: KeyError, entry: TracebackType) -> bool:
    """Whether the key was looked up in the function's `**kwargs`."""
    name = inspect.getargvalues(entry.tb_frame).keywords
    instructions = [each.argval for each in dis.get_instructions(entry.tb_frame.f_code) if each.offset < entry.tb_lasti]
    return name is not None and instructions[-2:] == [name, *error.args]
