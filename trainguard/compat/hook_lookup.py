"""Finds the entries of `hook_points.py` that the installed libraries lack. It imports none of those libraries."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trainguard.compat.hook_points import HOOK_POINTS, HookPoint, Use

failed_patches: Counter[HookPoint] = Counter()
"""How often `Patcher.wrap` found no target in this process. A guard reports the failures during its run."""


def missing(conditions: Collection[str], trainer: Any = None) -> list[HookPoint]:
    """The entries that such a run needs and lacks. A live run looks for log keys in the real logs instead."""
    return [
        point
        for point in HOOK_POINTS
        if point.when.issubset(conditions)
        and (point.use is not Use.LOGGED or "check" in conditions)
        and is_expected(point)
        and _is_missing(point, trainer)
    ]


def missing_for_scripts() -> list[str]:
    """A sentence for each missing patch target that keeps a checked script from training or loading weights.

    Only modules that have been imported are looked at, so call it after the patches are applied.
    """
    points = (point for point in HOOK_POINTS if "script" in point.when and is_expected(point))
    return [reason(point) for point in points if _is_missing(point, None)]


def declared(trainer: Any, name: str) -> HookPoint | None:
    """The entry for this name, if the installed release of the trainer's class is expected to have it."""
    points = (point for point in _named(name) if point.of_trainer and _base(trainer, point) is not None)
    return next(filter(is_expected, points), None)


def note_failed_patch(owner: Any, name: str) -> None:
    if not (points := _named(name)):
        raise LookupError(f"{owner!r} has no {name} to patch, and compat/hook_points.py does not list it")
    label = owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__
    for point in points:
        if is_expected(point) and "script" not in point.when:
            failed_patches[point._replace(owner=f":{label}")] += 1


def reason(point: HookPoint) -> str:
    module, _, kind = point.owner.partition(":")
    if not (library := point.library):
        return f"this {kind} has no {point.name} for trainguard to hook into"
    if point.use is Use.LOGGED:
        lack = f"does not log {point.name!r} in {kind}"
    else:
        lack = f"has no {'.'.join(filter(None, (kind or module, point.inside, point.name)))}"
    advice = f"upgrade trainguard, or install an earlier {library}"
    return f"{library} {_version(library)} {lack}, which trainguard needs; {advice}"


def is_expected(point: HookPoint) -> bool:
    """Whether the library is imported, in a release that should have it."""
    release = _release(_version(point.library))
    is_gone = bool(point.until) and release >= _release(point.until)
    return sys.modules.get(point.library) is not None and release >= _release(point.since) and not is_gone


@cache
def _named(name: str) -> tuple[HookPoint, ...]:
    return tuple(point for point in HOOK_POINTS if point.name == name)


def _version(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", ""))


@cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _base(trainer: Any, point: HookPoint) -> type | None:
    """By name, as TRL moves its trainers between modules."""
    name = point.owner.partition(":")[2]
    named = (kind for kind in type(trainer).__mro__ if kind.__name__ == name)
    return next((kind for kind in named if kind.__module__.startswith(f"{point.library}.")), None)


def _is_missing(point: HookPoint, trainer: Any) -> bool:
    if point.of_trainer:
        if (kind := _base(trainer, point)) is None:
            return False
        if point.use in (Use.PATCHED, Use.READ):
            is_called = point.use is Use.READ or _is_used(point, _modules_of(kind), in_functions=True)
            return not (is_called and _has(trainer, point))
        return not _is_used(point, _modules_of(kind))
    module_name, _, class_name = point.owner.partition(":")
    if (module := sys.modules.get(module_name)) is None:
        return not _is_installed(module_name)
    if (owner := vars(module).get(class_name) if class_name else module) is None:
        return True
    if point.use is Use.SET:
        return not _is_used(point, _modules_of(owner) if isinstance(owner, type) else [module_name])
    return not _has(owner, point)


def _has(owner: Any, point: HookPoint) -> bool:
    if isinstance(owner, ModuleType):  # Its `__getattr__` may import something.
        return vars(owner).get(point.name) is not None
    return hasattr(owner, point.name) if point.use is Use.READ else getattr(owner, point.name, None) is not None


def _is_installed(module: str) -> bool:
    library, *parts = module.split(".")
    paths = [Path(root, *parts) for root in getattr(sys.modules[library], "__path__", ())]
    return not paths or any(path.is_dir() or any(path.parent.glob(f"{path.name}.*")) for path in paths)


def _modules_of(kind: type) -> list[str]:
    return [base.__module__ for base in kind.__mro__[:-1]]


def _is_used(point: HookPoint, modules: Iterable[str], *, in_functions: bool = False) -> bool:
    found = (_names_in(module, point.inside, in_functions) for module in modules)
    return any(names is None or point.name in names for names in found)


@cache
def _names_in(module: str, inside: str, in_functions: bool) -> frozenset[Any] | None:
    """The names and constants in a module's code, or in its functions of one name. None if the code cannot be read."""
    if not (blocks := _code_of(module)):
        return None
    names: set[Any] = set()
    for code in blocks:
        if inside in ("", code.co_name) and (code.co_flags & inspect.CO_OPTIMIZED or not in_functions):
            names.update(code.co_names, code.co_varnames, code.co_cellvars)
            for constant in code.co_consts:
                names.update(
                    each for each in (constant if type(constant) is tuple else [constant]) if type(each) is str
                )
    return frozenset(names)


def _code_of(module: str) -> list[CodeType]:
    """The module's code as it is on disk, since frameworks replace methods of the imported classes."""
    try:
        code = sys.modules[module].__loader__.get_code(module)  # type: ignore[union-attr]
    except (AttributeError, ImportError, KeyError, OSError):
        return []
    return list(_blocks(code)) if code else []


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)
