"""`trainguard run`."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from trainguard.checks.config.readers.read import read_config
from trainguard.cli import output
from trainguard.cli.options import DialectOption, IgnoreOption, SelectOption, is_script, misplaced_option
from trainguard.core import settings
from trainguard.core.project import CONFIG
from trainguard.engine import progress
from trainguard.engine.bad_input import BadInput
from trainguard.preflight.discovery import SUFFIXES
from trainguard.runtime import run_command, run_script
from trainguard.runtime.guarded_program import guard_programs
from trainguard.training.program import Program, program_for

_SHELL_SUFFIXES = (".sh", ".bat", ".cmd", ".ps1")
_CANNOT_START = 126


def command(
    context: typer.Context,
    target: Annotated[
        str,
        typer.Argument(
            metavar="COMMAND|SCRIPT|CONFIG", help="A command, a Python script, a config, or a module (with -m)."
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the program unchanged.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    select: SelectOption = None,
    ignore: IgnoreOption = None,
    on_error: Annotated[
        str | None,
        typer.Option(metavar="raise|warn", help="raise stops the run at an error (default); warn only logs it."),
    ] = None,
    report_dir: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="Where to write the report and records. Default: a new folder in .trainguard/"
        ),
    ] = None,
    dialect: DialectOption = None,
) -> Callable[[], None]:
    """Run a command, a script or a config with every Trainer and accelerate loop guarded, in all its processes.

    A program that does not train is compared with the run that trained its model.

    For example: trainguard run axolotl train config.yaml, or trainguard run torchrun --nproc-per-node 8 train.py

    If the program adds a guard itself, that guard keeps its settings: --select, --ignore and --on-error do not apply.
    """
    progress.start(f"starting {target} under the guard")
    given: dict[str, Any] = {"select": settings.listed(select), "ignore": settings.listed(ignore), "on_error": on_error}
    try:
        if not module and target.lower().endswith(SUFFIXES):  # Guards in the program find its project by this.
            os.environ[CONFIG] = os.path.abspath(target)  # noqa: PTH100
        if (folder := settings.resolve(**given, report_dir=report_dir).report_dir) is not None:
            given["report_dir"] = os.environ[settings.REPORT_DIR] = str(folder)  # Guards in the program read it too.
        settings.live_guard_enabled()
        program = _program(target, arguments or [], dialect, module=module)
    except (ValueError, BadInput) as error:
        output.problem(str(error))
        raise typer.Exit(2) from None
    # The program starts outside the command-line parser, which would catch its exceptions and Ctrl-C.
    hint = misplaced_option(context, target, arguments or [])
    return partial(_run_child if program.kind == "command" else _run_here, program, given, hint)


def _program(target: str, arguments: list[str], dialect: str | None, *, module: bool) -> Program:
    if not module and target.lower().endswith(SUFFIXES):
        program = program_for(read_config(Path(target)), dialect, arguments)
        if program.kind == "command":  # It starts this environment's launcher by name.
            os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        return program
    if dialect:
        raise ValueError("--dialect can be used only with a config")
    if not module and not is_script(target) and shutil.which(target) and not _is_python_source(Path(target)):
        return Program("command", target, arguments)
    if module or is_script(target):
        if reason := run_script.missing(target, module=module):
            raise ValueError(reason)
    elif not Path(target).is_file():
        raise ValueError(f"cannot find {target!r}: it is not on the PATH, and does not exist as a file")
    elif not _is_python_source(Path(target)):
        raise ValueError(
            f"{target!r} is not a Python script; make it executable and run ./{target}, or put its shell first"
        )
    return Program("module" if module else "script", target, arguments)


def _is_python_source(file: Path) -> bool:
    """False for an executable whose shebang chooses the Python to use."""
    if not file.is_file() or file.suffix.lower() in _SHELL_SUFFIXES or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as opened:
        first = opened.readline(200)
    if first.startswith(b"#!"):
        return b"python" in first and not (os.sep in str(file) and os.access(file, os.X_OK))
    return b"\0" not in first


def _run_here(program: Program, given: dict[str, Any], hint: str) -> None:
    """A new Python replaces this process, so the program sees none of this command's imports or state."""
    target = ["-m", program.target] if program.kind == "module" else ["--", program.target]
    command = [sys.executable, *_interpreter_options(), *target, *program.arguments]
    if not run_command.IS_POSIX:  # Windows' `exec` starts another process, and ends this one at once.
        _run_child(Program("command", command[0], command[1:]), given, hint)
    guard_programs(given, in_this_process=True, hint=hint)
    os.execv(sys.executable, command)


def _interpreter_options() -> list[str]:
    """This Python's options, except those that would keep the new one from reading PYTHONPATH."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    is_unbuffered = getattr(sys.__stdout__, "write_through", False)
    return [option for option in options if option not in ("-I", "-E", "-S")] + ["-u"] * is_unbuffered


def _run_child(program: Program, given: dict[str, Any], hint: str) -> NoReturn:
    notes = guard_programs(given, in_this_process=False, hint=hint)
    try:
        status = run_command.wait_for([program.target, *program.arguments])
    except OSError as error:
        output.problem(f"{program.target!r} cannot be started: {error.strerror or error}")
        notes.finish(quietly=True)
        sys.exit(_CANNOT_START)
    notes.finish()
    run_command.end_with(status)
