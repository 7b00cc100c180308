"""Modules that a library loads under another package name: Hub kernels, and the files that Unsloth generates.

As of kernels 0.19 and Unsloth 2026.10.
"""

import sys
from collections.abc import Mapping
from types import FrameType, FunctionType
from typing import Any

_HUB_REPOSITORIES = ("LayerRepository", "LockedLayerRepository", "FuncRepository", "LockedFuncRepository")
_UNSLOTH_HEADER = "__UNSLOTH_VERSIONING__"
_UNSLOTH_COPIES = ("unsloth_cached_moe_utils", "moe_utils")
"""One file of `unsloth_zoo` is copied into the cache as it is. The user may have a module of the second name."""


def package_of(namespace: Mapping[str, Any]) -> str:
    """The package that the module with these globals belongs to, or that has downloaded or generated it."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if is_generated_by_unsloth(namespace) or (package in _UNSLOTH_COPIES and "install_to_cache" in namespace):
        return "unsloth"
    if package == "kernels" and _kernels() is None:
        return "the user's kernels"
    return "kernels" if package in _hub_packages() else package


def globals_of(code: FunctionType | FrameType) -> Mapping[str, Any]:
    """Unsloth also runs changed source in a copy of the globals of the module that it has taken it from."""
    block, namespace = (
        (code.f_code, code.f_globals) if isinstance(code, FrameType) else (code.__code__, code.__globals__)
    )
    return {"__name__": "unsloth"} if block.co_filename.startswith("<unsloth") else namespace


def is_generated_by_unsloth(namespace: Mapping[str, Any]) -> bool:
    """It writes changed copies of TRL's trainers and of Transformers' models."""
    return _UNSLOTH_HEADER in str(namespace.get("__doc__"))


def has_local_kernel(module: Any) -> bool:
    """Whether `kernels` has given a module a `forward` that does not come from the hub."""
    repository = vars(module).get("_kernel_repo")
    return repository is not None and not _is_on_the_hub(repository)


def _kernels() -> Any | None:
    """The library, if it is imported. The user's own package may have that name."""
    return module if hasattr(module := sys.modules.get("kernels"), "LayerRepository") else None


def _is_on_the_hub(repository: Any) -> bool:
    return any(type(repository) is getattr(_kernels(), name, None) for name in _HUB_REPOSITORIES)


def _hub_packages() -> set[str]:
    """The packages of loaded Hub kernels. A kernel from a local folder is the user's, even if it overrides one."""
    if (kernels := _kernels()) is None:
        return set()
    layers = getattr(sys.modules[kernels.LayerRepository.__module__], "_CACHED_LAYER", {})
    packages = {layer.__module__.partition(".")[0]: _is_on_the_hub(source) for source, layer in list(layers.items())}
    for loaded in getattr(kernels, "get_loaded_kernels", list)():
        packages[loaded.module.__name__] = getattr(loaded, "repo_info", None) is not None
    return {package for package, is_on_the_hub in packages.items() if is_on_the_hub}
