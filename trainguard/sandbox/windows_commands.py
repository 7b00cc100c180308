"""Decides from a Windows command line whether the programs in it could write to a file."""

import ntpath
import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress

from trainguard.sandbox import commands

_WORD = re.compile(r'(?:"(?:\\"|[^"])*"?|\\"|[^\s"])+')
_SHELL = re.compile(r'(?:"[^"]*"|\S+)\s+/c\s+(?:"(.*)"|(.*))', re.IGNORECASE | re.DOTALL)
_HARMLESS_REDIRECTION = re.compile(r"(\s[12])?>(\s*nul(?=$|[\s&|])|&[12])", re.IGNORECASE)
_READERS = ("chcp", "cls", "color", "dir", "rem", "systeminfo", "tasklist", "title", "type", "ver", "where")
_WRITERS_ON_WINDOWS = ("date", "sort")


def words_of(line: str) -> list[str]:
    return [word.replace('"', "") for word in _WORD.findall(line)] or [""]


def name_of(program: str) -> str:
    return ntpath.basename(program).lower().removesuffix(".exe")


def shell_line(program: str, line: str) -> str | None:
    """The LINE of `cmd /c LINE`."""
    found = _SHELL.fullmatch(line) if name_of(program) == "cmd" else None
    return found and (found[1] or found[2] or "")


def programs_in(program: str, line: str) -> list[list[str]] | None:
    """Each program with its arguments. None for a shell line that redirects to a file, or is too complex to analyze."""
    if (inner := shell_line(program, line)) is None:
        return [[program, *words_of(line)[1:]]]
    if re.search(r"[>^\n]", inner := _HARMLESS_REDIRECTION.sub(" ", inner)):
        return None
    return [words_of(part) for part in re.split(r"[&|]+", inner) if part.strip()]


def only_reads(program: list[str]) -> bool:
    """A batch file in the working directory would take precedence over the installed program of that name."""
    name = name_of(program[0])
    if any(os.path.exists(name + suffix) for suffix in (".bat", ".cmd")) or name in _WRITERS_ON_WINDOWS:
        return False
    is_installed = ntpath.isabs(program[0]) or ntpath.basename(program[0]) == program[0]
    return is_installed and (name in _READERS or commands.only_reads([name, *program[1:]]))


def is_missing(program: str) -> bool:
    return shutil.which(program) is None and not os.path.exists(program)


def is_this_python(program: str) -> bool:
    """Whether it is this Python or one of its console scripts. In a virtual environment, workers use its base."""
    from importlib.metadata import entry_points

    with suppress(OSError):
        file = shutil.which(program) or ""
        if any(os.path.samefile(file, own) for own in (sys.executable, getattr(sys, "_base_executable", ""))):
            return True
        is_installed = os.path.samefile(os.path.dirname(file), sysconfig.get_path("scripts"))
        return is_installed and name_of(file) in map(str.lower, entry_points(group="console_scripts").names)
    return False
