"""Redirects the Windows-only functions that access files or start programs to a copy tree."""

import ctypes
import errno
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from trainguard.sandbox import inside, raw, windows_commands
from trainguard.sandbox.effects import Effect, outside_the_view
from trainguard.sandbox.programs import Programs, Start
from trainguard.sandbox.redirect import locate
from trainguard.sandbox.replacing import Replacements
from trainguard.sandbox.session import Session
from trainguard.sandbox.tree import Tree

Function = Callable[..., Any]

# The names differ between the versions of Python.
_PATH_TESTS = {
    Effect.READ: ("_isdir", "_path_isdir", "_path_isfile", "_path_exists"),
    Effect.READ_LINK: ("_path_islink", "_path_isjunction", "_path_lexists"),
}
_STARTERS = ("execv", "execve", "spawnv", "spawnve", "startfile")
_ONLY_READS, _OPEN_EXISTING, _DELETE_ON_CLOSE = 0xA01200A9, 3, 0x04000000
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000


def replacements(session: Session, tree: Tree) -> Replacements:
    of_nt: dict[str, Function] = {
        **{name: partial(_ask, tree, effect) for effect, names in _PATH_TESTS.items() for name in names},
        **dict.fromkeys(_STARTERS, _refuse_to_start),
        "_getfullpathname": partial(_full_path, tree),
        "_getfinalpathname": partial(_final_path, tree),
        "system": lambda original, command: subprocess.call(command or "rem", shell=True),
    }
    of_api: dict[str, Function] = {
        "CopyFile2": partial(_copy_file, tree),
        "CreateFile": partial(_create_file, tree),
        "CreateJunction": partial(_create_junction, tree),
        "CreateProcess": partial(_create_process, Programs(session, tree), tree),
    }
    return {
        getattr(module, name): instead
        for module, functions in ((raw.system, of_nt), (import_module("_winapi"), of_api))
        for name, instead in functions.items()
        if hasattr(module, name)
    }


def end_children_with_this_process() -> None:
    """This works however the process ends. Windows has no process groups, and forgets a dead process's children."""
    kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job, limits = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), (ctypes.c_uint32 * 36)()
    limits[4] = _KILL_ON_CLOSE
    if kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)):
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))


def _ask(tree: Tree, effect: Effect, original: Function, /, *args: Any, **options: Any) -> bool:
    (path,) = (*args, *options.values())
    try:
        if isinstance(path, int) or not (name := os.fsdecode(path)):
            return bool(original(path))
        tree.expect_native_reading(name)
        return bool(original(tree.locate(name, effect).actual))
    except (OSError, ValueError):
        return False


def _full_path(tree: Tree, original: Function, /, path: Any) -> Any:
    """What `abspath` calls. The process's own working directory is a private folder."""
    full, path = original(path), os.fspath(path)
    if raw.is_device_name(os.fsdecode(full)):
        return full
    return original(os.path.join(os.fsencode(tree.cwd()) if isinstance(path, bytes) else tree.cwd(), path))


def _final_path(tree: Tree, original: Function, /, path: Any) -> Any:
    """What `realpath` calls. The system spells the names as they are on the disk."""
    found = tree.locate(os.fsdecode(path), Effect.READ)
    if raw.is_device_name(found.path) or not raw.mode_of(found.actual):
        return original(found.actual)
    spelled = tree.as_seen(raw.real_path(found.actual))
    final = raw.unlimited(spelled if spelled.lower() == found.path.lower() else found.path, always=True)
    return os.fsencode(final) if isinstance(os.fspath(path), bytes) else final


def _copy_file(tree: Tree, original: Function, /, source: str, target: str, *args: Any) -> Any:
    """What `shutil.copy2` calls from Python 3.12 on."""
    return original(locate(tree, source, Effect.READ).actual, locate(tree, target, Effect.OVERWRITE).actual, *args)


def _create_file(tree: Tree, original: Function, /, path: str, *args: Any) -> Any:
    access, _, _, disposition, flags, _ = args
    only_reads = not access & ~_ONLY_READS and disposition == _OPEN_EXISTING and not flags & _DELETE_ON_CLOSE
    found = locate(tree, path, Effect.READ if only_reads else Effect.WRITE)
    if not (only_reads or inside.session().allows(raw.plain(found.actual), Effect.WRITE)):
        inside.refuse(str(outside_the_view(path)))
    return original(found.actual, *args)


def _create_junction(tree: Tree, original: Function, /, source: str, link: str) -> Any:
    return original(locate(tree, source, Effect.MODIFY).actual, locate(tree, link, Effect.CREATE).actual)


def _refuse_to_start(original: Function, /, *args: Any, **options: Any) -> NoReturn:
    inside.refuse(f"starts a program with `os.{original.__name__}`, which cannot be kept from changing your files")


def _create_process(programs: Programs, tree: Tree, original: Function, file: Any, line: str, /, *args: Any) -> Any:
    """`subprocess`, `multiprocessing` and joblib all start their programs with this."""
    *options, environment, cwd, startup = args
    words = windows_commands.words_of(line)
    start = programs.with_environment([file or words[0], *words[1:]], environment, cwd)
    os.stat(cwd or ".")
    folder = locate(tree, cwd or ".", Effect.MODIFY)
    found = windows_commands.programs_in(start.arguments[0], line)
    others = [each for each in found or () if not windows_commands.is_this_python(each[0])]
    start.cwd = folder.actual
    if found is not None and not others:
        line = _with_scripts(tree, folder.path, line, [word for each in found for word in each])
    elif found is not None and all(map(windows_commands.only_reads, others)):
        if len(others) == len(found) and raw.mode_of(folder.path):
            start.cwd = folder.path
        git = next((each for each in others if windows_commands.name_of(each[0]) == "git"), None)
        if git and "--absolute-git-dir" not in git:  # That is how the index is found.
            programs.with_private_index(git, start)
    else:
        _refuse_unless_missing(programs, start, line)
    return original(file, line, *options, start.environment, start.cwd, startup)


def _with_scripts(tree: Tree, cwd: str, line: str, words: list[str]) -> str:
    """Python opens its script from native code."""
    for word in words:
        with suppress(OSError):
            if word.lower().endswith(".py") and os.path.isfile(path := os.path.join(cwd, word)):
                actual = locate(tree, path, Effect.READ if os.path.isabs(word) else Effect.MODIFY).actual
                if os.path.isabs(word) and actual != word:
                    line = f'"{actual}"'.join(re.split(rf'"?{re.escape(word)}"?', line))
    return line


def _refuse_unless_missing(programs: Programs, start: Start, line: str) -> None:
    if windows_commands.is_missing(start.arguments[0]):
        raise raw.error(errno.ENOENT, start.arguments[0])
    programs.require_confinement([windows_commands.shell_line(start.arguments[0], line) or line])
