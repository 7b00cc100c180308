"""Restores the code of torch, Transformers and PEFT that Liger and Unsloth replace with GPU kernels.

They assign to the libraries' modules and classes, and keep no originals (liger-kernel 0.8, Unsloth 2026.10). So the
statements that defined those names are run again, from the libraries' source files.
"""

import __future__

import ast
import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import nn

from trainguard.compat.ownership import LIBRARIES, is_user_defined
from trainguard.compat.patcher import Patcher

_PATCHING_PACKAGES = ("liger_kernel", "unsloth", "unsloth_zoo", "cut_cross_entropy")
_OTHER_LIBRARIES = LIBRARIES.difference(_PATCHING_PACKAGES)
# In this order, as the later ones import from the earlier ones.
_SHARED = (
    "torch.nn.functional",
    "torch.nn",
    "transformers.loss.loss_utils",
    "transformers.masking_utils",
    "transformers.modeling_utils",
)
_LAYER_PACKAGES = ("torch.nn.", "transformers.", "peft.")


def may_be_replaced() -> bool:
    return any(name in sys.modules for name in _PATCHING_PACKAGES)


def is_replacement(code: Any) -> bool:
    """Whether a function or a class is Liger's or Unsloth's, or a library's wrapper around one that is."""
    return callable(code) and is_user_defined(code, _OTHER_LIBRARIES) and not is_user_defined(code)


def restore_code(model: nn.Module, patcher: Patcher) -> None:
    """Restores the classes and functions that the model uses, or that building it from its config would use."""
    if not may_be_replaced():
        return
    used = {kind for module in model.modules() for kind in type(module).__mro__}
    names = sorted({kind.__module__ for kind in used if kind.__module__.startswith(_LAYER_PACKAGES)})
    for module in filter(None, map(sys.modules.get, dict.fromkeys([*_SHARED, *names, *_modeling_files(model)]))):
        _restore(module, used, patcher)


def original_class(kind: type, model: nn.Module) -> type:
    """After `restore_code`. Unsloth generates classes that have the names of Transformers' own."""
    files = _modeling_files(model) if may_be_replaced() and is_replacement(kind) else ()
    return next(filter(None, (getattr(sys.modules.get(file), kind.__name__, None) for file in files)), kind)


def _modeling_files(model: nn.Module) -> list[str]:
    files = {type(vars(module).get("config")).__module__ for module in model.modules()}
    return sorted(file.replace(".configuration_", ".modeling_") for file in files if file.startswith("transformers."))


def _restore(module: ModuleType, used: set[type], patcher: Patcher) -> None:
    names = _replaced_in(module)
    own = (each for each in (*vars(module).values(), *used) if issubclass(type(each), type))
    classes = {kind: found for kind in own if kind.__module__ == module.__name__ and (found := _replaced_in(kind))}
    for statement in ast.parse(inspect.getsource(module)).body if names or classes else ():
        with suppress(Exception):  # The kernel then stays, and a dry run that reaches it is skipped.
            if names.intersection(bound := set(_bound_by(statement))) or "*" in bound:
                patcher.update(module, {name: it for name, it in _run(statement, module).items() if name in names})
            for kind, methods in classes.items():
                if isinstance(statement, ast.ClassDef) and statement.name == kind.__name__:
                    patcher.update(kind, _methods(statement, kind, methods, module))


def _replaced_in(owner: Any) -> set[str]:
    def parts(name: str, value: Any) -> Collection[Any]:
        if type(value) is dict and name.isupper():  # A table of functions, such as that of the losses.
            return value.values()
        return (value.fget if type(value) is property else value,)

    return {name for name, value in vars(owner).items() if any(map(is_replacement, parts(name, value)))}


def _bound_by(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.ImportFrom):
        yield from (alias.asname or alias.name for alias in statement.names)
    elif isinstance(statement, ast.Assign):
        yield from (target.id for target in statement.targets if isinstance(target, ast.Name))


def _run(statement: ast.stmt, module: ModuleType, **names: Any) -> dict[str, Any]:
    """What the statement defines. Its functions get the module's own globals."""
    flags = __future__.annotations.compiler_flag if vars(module).get("annotations") is __future__.annotations else 0
    tree = ast.fix_missing_locations(ast.Module([statement], []))
    exec(compile(tree, str(module.__file__), "exec", flags, dont_inherit=True), vars(module), names)
    return names


def _methods(statement: ast.ClassDef, kind: type, names: set[str], module: ModuleType) -> dict[str, Any]:
    """The body of the class is run for the existing class, which its instances and subclasses keep."""

    def body_only(name: str, bases: Any, body: dict[str, Any]) -> dict[str, Any]:
        if "__classcell__" in body:
            body["__classcell__"].cell_contents = kind  # For `super()`.
        return body

    bare = ast.parse("class bare(metaclass=body_only): pass").body[0]
    vars(bare).update(name=statement.name, body=statement.body)
    body = _run(bare, module, body_only=body_only)[statement.name]
    # A decorator of the class may have wrapped both, so that one does not work without the other.
    wanted = names | {"__init__", "forward"}
    inherited = {name: getattr(super(kind, kind), name) for name in names if hasattr(super(kind, kind), name)}
    return inherited | {name: body[name] for name in wanted if name in body}
