"""Starts other programs inside the view, or refuses to.

This Python and its console scripts always start. A library that searches for a refused program, such as a compiler, is
told that there is none.
"""

import errno
import inspect
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from typing import Any

from trainguard.isolation import CHECK_VARIABLE
from trainguard.runtime import startup
from trainguard.sandbox import commands, inside, raw
from trainguard.sandbox.effects import Effect
from trainguard.sandbox.redirect import locate
from trainguard.sandbox.replacing import Replacements
from trainguard.sandbox.session import STARTED_AT, Session, calling_line, is_called_by_a_library
from trainguard.sandbox.tree import Tree

Function = Callable[..., Any]

_ABSOLUTE = re.compile(r"""(?:(?<=[\s'"=<>(;|&])|^)/[^\s'"`;|&<>()]+""")
_DEVICE = re.compile(r"/dev/(?!shm\b)")
TEMPORARY = ("TMPDIR", "TEMP", "TMP") if raw.IS_WINDOWS else ("TMPDIR",)
_INHERITED = ("PYTHONDONTWRITEBYTECODE", *TEMPORARY)
before_start: list[Callable[[dict[str, str]], None]] = []
"""Each may add to the environment of a program that is about to start."""


@dataclass
class Start:
    arguments: list[str]
    environment: dict[str, str]
    cwd: str | None = None


def replacements(session: Session, tree: Tree | None) -> Replacements:
    programs = Programs(session, tree)
    original = subprocess.Popen.__init__
    subprocess.Popen.__init__ = wraps(original)(lambda *args, **kwargs: programs.popen(original, *args, **kwargs))  # type: ignore[method-assign]
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc] # Otherwise a program would be prepared twice.
    execute = partial(programs.execute, os.execve)
    spawns: Replacements = {
        getattr(os, name): programs.spawn for name in ("posix_spawn", "posix_spawnp") if hasattr(os, name)
    }
    return spawns | {
        os.system: programs.system,
        os.execv: execute,
        os.execve: execute,
        import_module("_posixsubprocess").fork_exec: programs.fork_exec,
    }


class Programs:
    def __init__(self, session: Session, tree: Tree | None) -> None:
        self._session, self._tree, self._popen = session, tree, subprocess.Popen.__init__

    def popen(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        given = bound.arguments
        asked = given["args"]
        words = [asked] if isinstance(asked, str | bytes | os.PathLike) else list(asked)
        program = given.get("executable")
        if given.get("shell"):
            words = ["/bin/sh", "-c", *words]
        start = self._prepare([program or words[0], *words[1:]], given.get("env"), given.get("cwd"))
        arguments = [words[0], *start.arguments[1:]] if program else start.arguments
        given.update(args=arguments, executable=program and start.arguments[0], shell=False)
        given.update(env=start.environment, cwd=start.cwd)
        original(*bound.args, **bound.kwargs)
        args[0].args = asked

    def system(self, original: Function, /, command: Any) -> int:
        code = subprocess.call(os.fsdecode(command), shell=True)
        return code << 8 if code >= 0 else -code

    def spawn(self, original: Function, path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        start = self._prepare([path, *argv[1:]], env, None)
        if self._tree and any(action[0] == os.POSIX_SPAWN_OPEN for action in options.get("file_actions") or ()):
            self.require_confinement(start.arguments)
        return int(original(start.arguments[0], [argv[0], *start.arguments[1:]], start.environment, **options))

    def execute(self, execve: Function, original: Function, /, path: Any, argv: Any, env: Any = None) -> None:
        os.stat(path)  # `execvp` tries each folder of the PATH.
        if inside.is_worker():
            inside.refuse(f"replaces itself with `{' '.join(map(os.fsdecode, argv))}`")
        start = self._prepare([path, *argv[1:]], env, None)
        execve(start.arguments[0], [argv[0], *start.arguments[1:]], start.environment)

    def fork_exec(self, original: Function, /, *args: Any) -> int:
        """`multiprocessing` and joblib start their Pythons with this, bypassing `Popen`."""
        words, executables, close, passed, cwd, entries, *rest = args
        if sys._getframe(2).f_globals.get("__name__") != "subprocess":
            given = None if entries is None else dict(entry.split(b"=", 1) for entry in entries)
            environment = self._prepare([executables[0], *words[1:]], given, cwd).environment
            entries = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
        return int(original(words, executables, close, passed, cwd, entries, *rest))

    def _prepare(self, words: list[Any], environment: Mapping[Any, Any] | None, cwd: Any) -> Start:
        start = self.with_environment(words, environment, cwd)
        if self._tree is not None:
            self._place_in_tree(self._tree, start)
        return start

    def with_environment(self, words: list[Any], environment: Mapping[Any, Any] | None, cwd: Any) -> Start:
        """Adds the environment variables that make each Python process of the program join the view."""
        given = os.environ if environment is None else environment
        start = Start(
            list(map(os.fsdecode, words)),
            {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()},
            None if cwd is None else os.fsdecode(cwd),
        )
        if commands.skips_startup(start.arguments):
            self._refuse(start.arguments, "whose Python would not load trainguard, and could train")
        start.environment |= {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            CHECK_VARIABLE: self._session.to_json(),
            STARTED_AT: os.environ.get(STARTED_AT) or calling_line() or "",
        }
        startup.put_on_path(start.environment)
        for change in before_start:
            change(start.environment)
        return start

    def _place_in_tree(self, tree: Tree, start: Start) -> None:
        """Only Python's file functions are redirected, so any other program is given the tree's own paths."""
        cwd = tree.locate(start.cwd or ".", Effect.READ).path
        os.stat(start.cwd or ".")
        start.cwd = locate(tree, cwd, Effect.MODIFY).actual
        programs, search_path = commands.programs_in(start.arguments), start.environment.get("PATH", os.defpath)
        programs = programs and [each for each in programs if not commands.is_missing(each, search_path)]
        others = [each for each in programs or () if not commands.is_this_python(each, search_path)]
        if programs is not None and not others:
            start.arguments = [self._in_tree(tree, each, only=".py") for each in start.arguments]
            return
        line = commands.shell_line(start.arguments)
        words = commands.words_of(line) if line else start.arguments[1:]
        parts = {re.sub(r"[^/]*[*?[].*", "", part) or "." for word in words for part in word.split("=") if part}
        named = [os.path.join(cwd, os.path.expanduser(part)) for part in parts if "\0" not in part]
        named = [path for path in named if os.path.exists(path) or raw.mode_of(path)]
        if programs is not None and all(map(commands.only_reads, others)):
            is_git = any(os.path.basename(each[0]) == "git" for each in others)
            is_unchanged = all((found := tree.locate(path, Effect.READ)).actual == found.path for path in named)
            if raw.mode_of(cwd) and (is_git or (named and is_unchanged)):
                start.cwd = cwd  # To git and to `find`, a placeholder is not the file.
                if is_git:
                    self.with_private_index(words, start)
                return
        else:
            self.require_confinement(start.arguments)
        start.arguments = [self._in_tree(tree, each) for each in start.arguments]
        if home := start.environment.get("HOME"):
            start.environment["HOME"] = tree.link_target(home)
        for path in named:
            if not _is_program(path) and not _DEVICE.match(path):
                tree.make_private(path)

    def _in_tree(self, tree: Tree, word: str, only: str = "") -> str:
        def moved(found: re.Match[str]) -> str:
            path = found[0]
            is_path = os.path.isdir("/" + path.split("/")[1]) and path.strip("/") and not _DEVICE.match(path)
            if not is_path or not path.endswith(only) or tree.is_shared(path):
                return path
            if (only or _is_program(path)) and not tree.locate(path, Effect.READ).actual.startswith(tree.root):
                return path
            return tree.root + path

        return _ABSOLUTE.sub(moved, word)

    def with_private_index(self, words: list[str], start: Start) -> None:
        """Even `git status` and `git diff` write the index. `words` are those of git's command line."""
        ask = subprocess.Popen.__new__(subprocess.Popen)
        with suppress(OSError):
            folder = words[words.index("-C") : words.index("-C") + 2] if "-C" in words else []
            command = ["git", *folder, "rev-parse", "--absolute-git-dir"]
            self._popen(ask, command, cwd=start.cwd, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            index = f"{os.fsdecode(ask.communicate()[0]).strip()}/index"
            start.environment["GIT_INDEX_FILE"] = shutil.copy2(index, f"{self._session.shared}/index-{os.getpid()}")
        start.environment["GIT_OPTIONAL_LOCKS"] = "0"

    def require_confinement(self, arguments: list[str]) -> None:
        if not self._session.confines_programs:
            reason = "and this system cannot keep other programs from changing your files"
            self._refuse(arguments, f"{reason}. Do that step in Python, or check on Linux 5.19 or later")

    def _refuse(self, arguments: list[str], reason: str) -> None:
        command = commands.shell_line(arguments) or " ".join(arguments)
        if is_called_by_a_library():  # Libraries look for compilers and drivers in this way, and work without them.
            raise FileNotFoundError(errno.ENOENT, f"trainguard did not start `{command}`, {reason}")
        inside.refuse(f"runs `{command}`, {reason}")


def _is_program(path: str) -> bool:
    mode = raw.mode_of(path, follow=True)
    return stat.S_ISREG(mode) and os.path.basename(os.path.dirname(path)) in ("bin", "sbin")
