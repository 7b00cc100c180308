"""Recovers the callee and the arguments of a call that raised in compiled code, from the caller's frame and source.

So a healthy step pays nothing. An argument that could only be recovered by calling user code again is listed as
unknown.
"""

import ast
import inspect
import linecache
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

import torch

from trainguard.inspection.source import outside_torch, place

UNKNOWN = object()
"""Marks a value that could only be recovered by running user code again."""

_PURE_METHODS = frozenset({
    "bfloat16", "clone", "contiguous", "cpu", "detach", "double", "expand", "flatten", "float", "half", "int", "long",
    "movedim", "narrow", "permute", "reshape", "size", "squeeze", "swapaxes", "t", "to", "transpose", "type_as",
    "unflatten", "unsqueeze", "view",
})  # fmt: skip
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}


@dataclass(frozen=True)
class FailedCall:
    callee: Any
    positional: list[tuple[str, Any]]
    """The source text and the value of each."""
    keywords: dict[str, Any]
    location: str


def failed_call(error: BaseException) -> FailedCall | None:
    """The innermost call outside torch and trainguard. None if the error is not from a call, or there is no source."""
    entries = list(outside_torch(error.__traceback__))
    if not entries or (node := _call_at(entries[-1])) is None:
        return None
    frame = entries[-1].tb_frame
    positional: list[tuple[str, Any]] = []
    for argument in node.args:
        if not isinstance(argument, ast.Starred):
            positional.append((ast.unparse(argument), _value(argument, frame)))
        elif isinstance(values := _value(argument.value, frame), tuple | list):
            positional += [(f"{ast.unparse(argument.value)}[{at}]", value) for at, value in enumerate(values)]
        else:
            return None
    keywords: dict[str, Any] = {}
    for keyword in node.keywords:
        value = _value(keyword.value, frame)
        keywords |= value if keyword.arg is None and isinstance(value, dict) else {keyword.arg or "**": value}
    location = place(frame.f_code.co_filename, entries[-1].tb_lineno)
    return FailedCall(_value(node.func, frame), positional, keywords, location)


def _call_at(entry: TracebackType) -> ast.Call | None:
    if (span := inspect.getframeinfo(entry, context=0).positions) is None:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(entry.tb_frame.f_code.co_filename, entry.tb_frame.f_globals)))
    except (SyntaxError, ValueError):
        return None
    end = (span.end_lineno, span.end_col_offset)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return next((node for node in calls if (node.end_lineno, node.end_col_offset) == end), None)


def _value(node: ast.expr, frame: FrameType) -> Any:
    try:
        with torch.no_grad():
            return _evaluate(node, frame)
    except Exception:
        return UNKNOWN


def _evaluate(node: ast.expr | None, frame: FrameType) -> Any:
    """Evaluates lookups, arithmetic and tensor methods without side effects. No other call is repeated."""
    match node:
        case None:
            return None
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return frame.f_locals[name] if name in frame.f_locals else frame.f_globals[name]
        case ast.Attribute(owner, name):
            return getattr(_evaluate(owner, frame), name)
        case ast.Tuple(items) | ast.List(items):
            values = [_evaluate(item, frame) for item in items]
            return values if isinstance(node, ast.List) else tuple(values)
        case ast.Slice(lower, upper, step):
            return slice(*(_evaluate(part, frame) for part in (lower, upper, step)))
        case ast.Subscript(owner, index):
            return _evaluate(owner, frame)[_evaluate(index, frame)]
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_evaluate(operand, frame))
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_evaluate(left, frame), _evaluate(right, frame))
        case ast.Call(ast.Attribute(owner, name), args, keywords) if name in _PURE_METHODS:
            if isinstance(tensor := _evaluate(owner, frame), torch.Tensor):
                named = {str(keyword.arg): _evaluate(keyword.value, frame) for keyword in keywords}
                return getattr(tensor, name)(*(_evaluate(argument, frame) for argument in args), **named)
    raise LookupError(ast.unparse(node))
