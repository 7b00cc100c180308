"""`trainguard run`."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from trainguard import settings
from trainguard.cli import output
from trainguard.cli.check import IgnoreOption
from trainguard.runtime import run_script
from trainguard.runtime.autopatch import guard_every_trainer

_NOTHING_GUARDED = (
    "trainguard guarded nothing: the program built no Trainer in this process. "
    "A loop of your own needs trainguard.LoopGuard."
)


def command(
    target: Annotated[str, typer.Argument(metavar="SCRIPT", help="A script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on as they are.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    ignore: IgnoreOption = None,
    on_error: Annotated[str | None, typer.Option(metavar="raise|warn", help="Whether an error stops the run.")] = None,
) -> Callable[[], None]:
    """Run a script with every Trainer guarded, without editing it.

    Under a launcher: accelerate launch -m trainguard run train.py
    """
    ignored = settings.listed(ignore)
    try:
        settings.resolve(ignore=ignored, on_error=on_error)
        settings.live_guard_enabled()
        if reason := run_script.missing(target, module=module):
            raise ValueError(reason)
    except ValueError as error:
        output.problem(str(error))
        raise typer.Exit(2) from None
    trainers = guard_every_trainer(ignore=ignored, on_error=on_error)

    def launch() -> None:
        run_script.launch(target, arguments or [], module=module)
        if not trainers and "trainguard.runtime.loop" not in sys.modules:
            output.text(_NOTHING_GUARDED, stderr=True)

    # It is started outside the command line's parser, which would take its exceptions and Ctrl-C for its own.
    return launch
