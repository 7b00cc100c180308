"""Reads free space and write access to folders from the real file system.

The view would report those of the temporary folder, and a check would miss a full or read-only output folder.
"""

import os
import stat
from collections.abc import Callable
from typing import Any

from trainguard.sandbox import raw
from trainguard.sandbox.effects import Effect
from trainguard.sandbox.replacing import Replacements
from trainguard.sandbox.tree import Tree

_real_root: list[str] = []


def keep() -> None:
    """To be called before the process enters an overlay. Other programs do not inherit the descriptor."""
    _real_root.append(f"/proc/self/fd/{os.open(os.sep, os.O_PATH)}")


def replacements(tree: Tree | None) -> Replacements:
    def real(path: Any) -> str:
        prefix = _real_root[0] if _real_root and raw.mode_of(_real_root[0]) else ""
        return prefix + os.path.realpath(os.fsdecode(path))

    def actual(path: Any, effect: Effect) -> Any:
        return tree.locate(os.fsdecode(path), effect).actual if tree and path else path

    def free_space(original: Callable[..., Any], path: Any) -> Any:
        if isinstance(path, int):
            return original(path)
        original(actual(path, Effect.READ))
        existing = real(path)
        while not raw.mode_of(existing) and existing != os.path.dirname(existing):
            existing = os.path.dirname(existing)
        return original(existing)

    def access(original: Callable[..., Any], path: Any, mode: int, **options: Any) -> bool:
        if options.get("dir_fd") is not None:
            return bool(original(path, mode, **options))
        try:
            seen = actual(path, Effect.READ if options.get("follow_symlinks", True) else Effect.READ_LINK)
        except OSError:
            return False
        if mode & os.W_OK and all(stat.S_ISDIR(raw.mode_of(each, follow=True)) for each in (seen, real(path))):
            seen = real(path)
        return bool(original(seen, mode, **options))

    asking = (getattr(raw.system, name) for name in ("statvfs", "_getdiskusage") if hasattr(raw.system, name))
    return dict.fromkeys(asking, free_space) | {os.access: access}
