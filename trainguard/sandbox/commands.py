"""Decides from a command line whether the programs in it could write to a file."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

_SHELLS = ("sh", "bash", "dash", "zsh")
_READERS = {
    *("basename", "cat", "cd", "clear", "cut", "date", "df", "dirname", "du", "echo", "egrep", "false", "free", "grep"),
    *("head", "hostname", "id", "ls", "lscpu", "lspci", "lsb_release", "md5sum", "nproc", "printenv", "printf", "ps"),
    *("pwd", "readlink", "realpath", "sha256sum", "shasum", "sleep", "stat", "sw_vers", "tail", "test", "tr", "true"),
    *("uname", "uptime", "wc", "which", "whoami"),
}
# Programs that only read if their arguments match.
_READS_WITH = {
    "git": r"(-C \S+ )?(rev-parse|rev-list|describe|status|diff|log|show|ls-files|--version|branch --show-current"
    r"|config --get|remote (-v|get-url)|symbolic-ref( --short| -q)* HEAD$)(?!.*--output).*",
    "nvidia-smi": r"(?!.*(-f\b|--filename)).*",
    "find": r"(?!.*-(delete|exec|ok|fprint|fls)).*",
    "sort": r"(?!.*(-\w*o|--output)).*",
    "file": r"(-b )?[^-].*",
    "sysctl": r"(-n )?[\w. ]+",
    "ldconfig": r"-p",
    **dict.fromkeys(("nvcc", "gcc", "g++", "cc", "c++", "clang", "ninja", "ffmpeg"), r"-V|--?version|-dumpversion"),
}
_SHELL_BUILTINS = {
    *(".", "alias", "builtin", "case", "command", "coproc", "declare", "enable", "eval", "exec", "export", "fc", "for"),
    *("function", "hash", "history", "if", "let", "local", "read", "readonly", "select", "set", "source", "time"),
    *("trap", "typeset", "unset", "until", "while"),
}
_SKIPS_STARTUP = re.compile(
    r"""\bpython[\d.]*(\.exe)?['"]?(\s+-[XW]\s+\S+|\s+-(?![cm])\w+)*?\s+-[a-zA-Z]*[IES]\b"""
    r"|\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)"
)
_HARMLESS_REDIRECTION = re.compile(r"[0-9&]?>>?\s*/dev/null\b|[0-9]?>&[0-9]\b")


def words_of(command: str) -> list[str]:
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError):
        return list(lexer)
    return [*command.split(), "("]  # With a quote that is not closed, it counts as too complex.


def shell_line(arguments: list[str]) -> str | None:
    """The LINE of `sh -c LINE`."""
    is_shell = len(arguments) > 2 and Path(arguments[0]).name in _SHELLS and arguments[1] == "-c"
    return arguments[2] if is_shell else None


def programs_in(arguments: list[str]) -> list[list[str]] | None:
    """Each program with its arguments. None for a shell line that redirects to a file, or is too complex to analyze."""
    if (line := shell_line(arguments)) is None:
        return [arguments]
    if "`" in line or "$(" in line:
        return None
    found: list[list[str]] = [[]]
    for word in words_of(_HARMLESS_REDIRECTION.sub(" ", line)):
        if word in (";", "&&", "||", "|"):
            found.append([])
        elif word and set(word) <= set("();|&<>") and word != "<":
            return None
        elif found[-1] or not re.match(r"(?!PATH|PYTHON|LD_|TRAINGUARD)\w+=", word):
            found[-1].append(word)
    return [each for each in found if each]


def only_reads(program: list[str]) -> bool:
    name = Path(program[0]).name
    is_installed = "/" not in program[0] or Path(program[0]).parent.name in ("bin", "sbin")
    is_reading = name in _READS_WITH and bool(re.fullmatch(_READS_WITH[name], " ".join(program[1:])))
    return is_installed and (name in _READERS or is_reading)


def is_missing(program: list[str], search_path: str | None) -> bool:
    """Starting it would fail, and do nothing else. Shell builtins have no file, and are not missing."""
    is_plain = re.fullmatch(r"[\w.+-]+", program[0]) and program[0] not in _SHELL_BUILTINS
    return bool(is_plain) and shutil.which(program[0], path=search_path) is None


def is_this_python(program: list[str], search_path: str | None) -> bool:
    """Whether it is this Python or one of its console scripts, which join the view as they start."""
    with suppress(OSError):
        file = shutil.which(program[0], path=search_path) or ""
        if os.path.samefile(file, sys.executable):
            return True
        with open(file, "rb") as script:
            first = os.fsdecode(script.readline(1024))
        words = first[2:].split() if first.startswith("#!") else []
        words = words[1:] if words and Path(words[0]).name == "env" else words
        return len(words) == 1 and os.path.samefile(shutil.which(words[0], path=search_path) or "", sys.executable)
    return False


def skips_startup(arguments: list[str]) -> bool:
    """Whether it starts a Python that would not import trainguard's `sitecustomize`."""
    return bool(_SKIPS_STARTUP.search(" ".join(arguments)))
