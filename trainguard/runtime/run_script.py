"""Runs a script or a module in this process as `python` would. Imports no training library."""

import importlib.machinery
import os
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path


def missing(target: str, *, module: bool) -> str | None:
    """Why the target cannot be run, if that can be determined without running any of it."""
    if not module:
        return None if Path(target).is_file() else f"the script {target!r} does not exist, or is not a file"
    if not all(target.split(".")) or target.endswith(".py") or os.sep in target or "/" in target:
        return f"{target!r} is not a module name, such as package.train"
    top, path = target.partition(".")[0], sys.path
    sys.path = [str(Path.cwd()), *path]
    try:
        found = top in sys.modules or any(finder.find_spec(top, None) for finder in sys.meta_path)
    finally:
        sys.path = path
    return None if found else f"there is no module named {top!r} in {Path.cwd()} or among the installed packages"


def launch(target: str, arguments: Sequence[str], *, module: bool) -> None:
    """Does not restore `sys.argv`, `sys.path` and `__main__`, so the process should end with the target."""
    sys.argv = ["-m" if module else target, *arguments]
    sys.path.insert(0, str(Path.cwd()) if module else str(Path(target).resolve().parent))
    importlib.invalidate_caches()
    if module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        _run_file(str(Path(target).absolute()))


def _run_file(file: str) -> None:
    """`runpy.run_path` cannot keep `argv[0]` as it was typed while `__file__` is absolute."""
    code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=file, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", file))
    exec(code, vars(main))
