"""Reads what a reward function asks for, and why a call of it has failed."""

import dis
import functools
import inspect
import re
from collections.abc import Collection, Iterator
from types import CodeType, TracebackType
from typing import Any

from torch import nn

from trainguard.checks.rewards.facts import RewardFailure, RewardFunction
from trainguard.compat import trl_rollouts
from trainguard.compat.ownership import is_user_defined
from trainguard.inspection.source import defined_at, describe, outside_torch, raised_at

_CALLED_PENALTY = re.compile("penal|punish", re.IGNORECASE)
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
        steps = [step for code in _code_of(function) for step in dis.get_instructions(code)]
        values = [part for step in steps for part in (step.argval if type(step.argval) is tuple else [step.argval])]
        read = {value for value in values if isinstance(value, str)}
        has_minus = any(step.opname == "UNARY_NEGATIVE" for step in steps) or any(
            isinstance(value, float) and value < 0 for value in values
        )
        yield RewardFunction(
            name,
            weight,
            defined_at(function) or name,
            tuple(column for column in columns if column in read and column != "prompt"),
            weight < 0 or has_minus or bool(_CALLED_PENALTY.search(name)),
        )


def _code_of(function: Any) -> Iterator[CodeType]:
    """With that of its comprehensions and inner functions."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    waiting = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)]
    while waiting:
        if isinstance(code := waiting.pop(), CodeType):
            yield code
            waiting += code.co_consts


def read_failure(trainer: Any, error: BaseException) -> RewardFailure | None:
    """None if the exception is not of a reward function."""
    if (call := trl_rollouts.failing_call(error)) is None:
        return None
    place, rows, completions = call
    function, columns, text = trainer.reward_funcs[place], tuple(rows[0]), str(error)
    *_, last = outside_torch(error.__traceback__)
    is_call = last.tb_frame.f_globals.get("__name__", "").startswith("trl.trainer.")
    missing: list[str] = []
    if is_call and isinstance(error, TypeError) and (absent := _MISSING_ARGUMENTS.search(text)):
        missing = re.findall(r"'(\w+)'", absent[1])
    elif isinstance(error, KeyError) and _is_keyword(error, last):
        missing = [error.args[0]]
    gets_messages = isinstance(completions[0], list)
    return RewardFailure(
        name=trainer.reward_func_names[place] or type(function).__name__,
        error=describe(error),
        location=defined_at(function) if is_call else raised_at(error, prefer_user_code=True),
        missing=tuple(missing),
        columns=columns,
        source="model"
        if isinstance(function, nn.Module)
        else "result"
        if is_call
        else "function"
        if is_user_defined(function)
        else "library",
        gets_messages=gets_messages,
        wrong_form=bool((_LIST_FOR_TEXT if gets_messages else _TEXT_FOR_LIST).search(text)),
    )


def _is_keyword(error: KeyError, entry: TracebackType) -> bool:
    """Whether the key was looked for among the function's further keyword arguments."""
    name = inspect.getargvalues(entry.tb_frame).keywords
    steps = [step.argval for step in dis.get_instructions(entry.tb_frame.f_code) if step.offset < entry.tb_lasti]
    return name is not None and steps[-2:] == [name, *error.args]
