"""Finds the collator that `--collator module:name` names."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from trainguard.engine.bad_input import BadInput, as_bad_input

_TOKENIZER_NAMES = ("tokenizer", "tok", "processing_class")


def import_collator(spec: str) -> Callable[..., Any]:
    """Import `module:name` from the working directory."""
    module, _, name = spec.partition(":")
    if not module or not name:
        raise BadInput("collator", f"--collator takes module:name, such as my_data:collate, not {spec!r}")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # Kept for the module's later imports and for dataloader workers.
    with as_bad_input("collator", f"cannot import the collator {spec!r}"):
        found = pkgutil.resolve_name(f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{name}")
    if not callable(found):
        raise BadInput("collator", f"the collator {spec!r} is a {type(found).__name__}, which cannot be called")
    return found


def make_collator(found: Callable[..., Any], tokenizer: Any) -> Callable[..., Any]:
    """A class, or a function that takes only the tokenizer or nothing, is a factory. Anything else is a collator."""
    is_class = issubclass(type(found), type)
    if not (is_class or type(found) in (FunctionType, MethodType)):
        return found
    with as_bad_input("collator", f"cannot create a collator with {found.__name__}"):
        parameters = [
            p for p in inspect.signature(found).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        given = {p.name: tokenizer for p in parameters if p.name in _TOKENIZER_NAMES}
        required = [p for p in parameters if p.default is p.empty and p.name not in given]
        if is_class:
            made = found(tokenizer) if required and not given else found(**given)
        elif required:
            return partial(found, **given) if given else found
        else:
            made = found(**given)
    if not callable(made):
        raise BadInput("collator", f"{found.__name__} returned a {type(made).__name__}, which cannot be called")
    return made
