"""Shapes in jaxtyping's axis syntax. Matching uses only what `torch.compile` can trace."""

import ast
import re
from typing import Any, NamedTuple

MAX_LENGTH = 200

Formula = Any
"""A number, a name, or a tuple of an operator and two formulas."""

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}


class Axis(NamedTuple):
    text: str
    size: Formula
    """None for any size."""
    is_variadic: bool
    broadcasts: bool


class ShapeSpec:
    def __init__(self, text: str, owner: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f'the shape of {owner} must be a string such as "B N D", not {type(text).__name__}')
        if len(text) > MAX_LENGTH:
            raise ValueError(f"the shape of {owner} is longer than {MAX_LENGTH} characters")
        self.text = text
        try:
            self.axes = tuple(map(_axis, text.split()))
        except ValueError as error:
            raise ValueError(f"the shape of {owner}, {text!r}, is not valid: {error}") from None
        variadic = [at for at, axis in enumerate(self.axes) if axis.is_variadic]
        if len(variadic) > 1:
            raise ValueError(f"the shape of {owner}, {text!r}, has more than one of *name and ...")
        self.variadic = variadic[0] if variadic else None
        self.binds = {axis.size for axis in self.axes if isinstance(axis.size, str)}
        self.needs = {name for axis in self.axes if isinstance(axis.size, tuple) for name in _names(axis.size)}
        self.computed = any(isinstance(axis.size, tuple) for axis in self.axes)

    def mismatch(self, shape: Any, bound: dict[str, Any], formulas: bool = True) -> str | None:
        """Why the shape does not fit, or None. Names that appear for the first time are added to `bound`."""
        spare = len(shape) - len(self.axes)
        if (spare != 0) if self.variadic is None else (spare < -1):
            wanted = len(self.axes) if self.variadic is None else f"at least {len(self.axes) - 1}"
            return f"has {len(shape)} dimensions, not {wanted}"
        at = 0
        for text, size, is_variadic, broadcasts in self.axes:
            actual = tuple(shape[at : at + spare + 1]) if is_variadic else shape[at]
            at += spare + 1 if is_variadic else 1
            if size is None or (broadcasts and not is_variadic and actual == 1):
                continue
            if isinstance(size, str):
                if is_variadic:
                    if not _bind_variadic(size, actual, broadcasts, bound):
                        return f"has {actual} for {text}, which is {bound[size]} elsewhere"
                elif size not in bound:
                    bound[size] = actual
                elif bound[size] != actual:
                    return f"has size {actual} in dimension {at - 1}, where {text} is {bound[size]}"
            elif isinstance(size, int):
                if size != actual:
                    return f"has size {actual} in dimension {at - 1}, not {size}"
            elif formulas:
                value = _evaluate(size, bound)
                if value is not None and value != actual:
                    return f"has size {actual} in dimension {at - 1}, where {text} is {value}"
        return None

    def resolved(self, bound: dict[str, Any], actual: tuple[int, ...]) -> tuple[Any, ...]:
        """The declared sizes. An unbound axis takes the actual size, or its name where the ranks differ."""
        spare = len(actual) - len(self.axes)
        aligned = spare == 0 if self.variadic is None else spare >= -1
        sizes: list[Any] = []
        for axis in self.axes:
            value = None if axis.size is None else _evaluate(axis.size, bound)
            if axis.is_variadic:
                sizes += actual[len(sizes) : len(sizes) + max(spare + 1, 0)] if value is None else value
            elif axis.broadcasts and aligned and actual[len(sizes) : len(sizes) + 1] == (1,):
                sizes.append(1)
            elif value is None:
                sizes.append(actual[len(sizes)] if aligned and len(sizes) < len(actual) else axis.text)
            else:
                sizes.append(int(value) if value == int(value) else value)
        return tuple(sizes)


def _bind_variadic(name: str, actual: tuple[int, ...], broadcasts: bool, bound: dict[str, Any]) -> bool:
    """`bound[name]` is the broadcast of the shapes so far, and is fixed once one was given without `#`."""
    known, fixed = bound.get(name, actual), bound.get("=" + name, False)
    width = max(len(known), len(actual))
    joint = []
    for old, new in zip((1,) * (width - len(known)) + known, (1,) * (width - len(actual)) + actual, strict=True):
        if old != new and old != 1 and new != 1:
            return False
        joint.append(new if old == 1 else old)
    if (fixed and tuple(joint) != known) or (not broadcasts and tuple(joint) != actual):
        return False
    bound[name], bound["=" + name] = tuple(joint), fixed or not broadcasts
    return True


def _axis(text: str) -> Axis:
    if text == "...":
        return Axis(text, None, True, False)
    match = re.fullmatch(r"([*#_]*)(?:\w+=)?([*#_]*)(.*)", text)
    assert match is not None
    marks, body = match[1] + match[2], match[3]
    if "," in body:
        raise ValueError("axes are separated by spaces, not commas")
    if "_" in marks:
        return Axis(text, None, "*" in marks, False)
    try:
        size = _formula(ast.parse(body, mode="eval").body) if not body.isidentifier() else body
    except SyntaxError:
        raise ValueError(f"{text!r} is not a name, number or formula") from None
    if "*" in marks and not isinstance(size, str):
        raise ValueError(f"in {text!r}, * must be followed by a name")
    return Axis(text, f"*{size}" if "*" in marks else size, "*" in marks, "#" in marks)


def _formula(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return name
        case ast.Set([ast.Name(name)]):
            return ("+", f"{{{name}}}", 0)
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return (_SIGNS[type(sign)], _formula(left), _formula(right))
    raise ValueError(
        f"a formula may contain names, integers, {{arguments}} and + - * / // %, not {ast.unparse(node)!r}"
    )


def _names(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return _names(formula[1]) | _names(formula[2])
    return {formula} if isinstance(formula, str) else set()


def _evaluate(formula: Formula, bound: dict[str, Any]) -> Any:
    """None if the formula has no value, as when it depends on an optional argument that was left out."""
    if not isinstance(formula, tuple):
        return bound.get(formula) if isinstance(formula, str) else formula
    sign, left, right = formula[0], _evaluate(formula[1], bound), _evaluate(formula[2], bound)
    if left is None or right is None:
        return None
    if sign in ("+", "-", "*"):
        return left + right if sign == "+" else left - right if sign == "-" else left * right
    if right == 0:
        return None
    if sign == "%":
        return left % right
    return left // right if sign == "//" or left % right == 0 else left / right
