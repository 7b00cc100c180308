"""Reroutes chosen calls in a model's attention source, as an edit to that source would."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

_HOOK = "__planted__"
_ATTENTION = re.compile("att(ention|n)|head", re.IGNORECASE)


@contextmanager
def rerouted(model: Any, methods: set[str], hook: Callable[..., Any]) -> Iterator[None]:
    """`x.method(*args)` becomes `hook(site, x.method, *args)`, where `site` names the place in the source."""
    homes = {type(part).__module__ for part in model.modules()} | {"transformers.integrations.sdpa_attention"}
    with ExitStack() as stack:
        for home in homes:
            if home.startswith("transformers."):
                module = sys.modules[home]
                stack.enter_context(patch.dict(vars(module), {_HOOK: hook}))
                codes = _recompiled(module, methods)
                for function in _functions(module):
                    if code := codes.get(function.__code__.co_qualname):
                        stack.enter_context(code_replaced(function, code))
        yield


@contextmanager
def code_replaced(function: Any, code: CodeType) -> Iterator[None]:
    """Changes a function for everyone who already holds it."""
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


def _recompiled(module: ModuleType, methods: set[str]) -> dict[str, CodeType]:
    tree = ast.parse(inspect.getsource(module))
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and _ATTENTION.search(node.name.replace("LMHead", ""))
    ]
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in methods:
            site = f"{module.__name__}:{node.end_lineno}:{node.end_col_offset}"
            node.func, node.args = ast.Name(_HOOK, ast.Load()), [ast.Constant(site), node.func, *node.args]
    compiled = compile(ast.fix_missing_locations(tree), str(module.__file__), "exec")
    return {code.co_qualname: code for code in _nested(compiled) if _HOOK in code.co_names}


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _functions(module: ModuleType) -> Iterator[FunctionType]:
    for value in list(vars(module).values()):
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(member, FunctionType | staticmethod):
                function = inspect.unwrap(member)
                if isinstance(function, FunctionType) and function.__globals__ is vars(module):
                    yield function
