"""`trainguard check`."""

import math
import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli.conclusion import conclude
from trainguard.cli.many import check_many
from trainguard.cli.options import (
    CollatorOption,
    DialectOption,
    Format,
    FormatOption,
    IgnoreOption,
    OverridesOption,
    PageOption,
    SelectOption,
    StrictOption,
    VerboseOption,
    is_script,
    misplaced_option,
)
from trainguard.cli.request import Request
from trainguard.engine import progress
from trainguard.engine.bad_input import BadInput
from trainguard.memory import gpus
from trainguard.preflight.discovery import SUFFIXES, Found, find_configs
from trainguard.render.text import counted


def command(
    context: typer.Context,
    target: Annotated[
        str,
        typer.Argument(metavar="CONFIG|FOLDER|SCRIPT.py", help="A YAML or JSON config, a folder of them, or a script."),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]", help="More configs and folders, or the script's arguments.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="The target is a module, as in `python -m`.")] = False,
    form: FormatOption = Format.text,
    page: PageOption = None,
    select: SelectOption = None,
    ignore: IgnoreOption = None,
    strict: StrictOption = None,
    verbose: VerboseOption = False,
    overrides: OverridesOption = None,
    collator: CollatorOption = None,
    max_rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Read at most N rows of each split.")] = None,
    dialect: DialectOption = None,
    launch: Annotated[
        Path | None,
        typer.Option(
            "--accelerate-config",
            metavar="FILE",
            help="An accelerate or DeepSpeed config to check with the training config.",
        ),
    ] = None,
    load_weights: Annotated[bool, typer.Option("--load-weights", help="Load the model's real weights.")] = False,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GIB", help="The memory of each training GPU. Default: that of the visible GPUs."),
    ] = None,
    only_configs: Annotated[
        bool, typer.Option("--only-configs", help="Skip named files that are not training configs, as in a folder.")
    ] = False,
) -> None:
    """Check a training job before it runs, without weights or a GPU.

    Put options before the script: everything after it is passed to the script.
    Exits with 0 on a pass, 1 if an error is found, and 2 if the check could not be completed.
    """
    if page is not None and os.path.realpath(page) == os.path.realpath(target):
        raise typer.BadParameter("the report would overwrite the file that is being checked", param_hint="--html")
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise typer.BadParameter("it must be a number of GiB above 0", param_hint="--gpu-memory")
    is_many = not (module or is_script(target)) and bool(arguments or only_configs or os.path.isdir(target))  # noqa: PTH112
    progress.start("looking for configs" if is_many else f"checking {target}")
    request = Request(
        select, ignore, strict, overrides or [], collator, max_rows, dialect, launch, load_weights, gpu_memory,
        gpus.of_this_machine(),
    )  # fmt: skip
    if module or is_script(target):
        checked = request.check_program(target, arguments or [], module=module)
        if checked.problem is not None and (hint := misplaced_option(context, target, arguments or [])):
            checked.problem += f". {hint}"
        conclude(checked, form, page, verbose=verbose)
    if not is_many:
        conclude(request.check_config(target), form, page, verbose=verbose)
    with request.recording(target) as refused:
        found = _configs([target, *(arguments or [])], page, only_configs=only_configs)
    if refused.problem is not None:
        conclude(refused, form, None, verbose=verbose)
    progress.show(f"checking {counted(len(found.configs), 'config')}")
    check_many(found, request, form, verbose=verbose)


def _configs(targets: list[str], page: Path | None, *, only_configs: bool) -> Found:
    first, *others = targets
    if others and shutil.which(first) and not Path(first).exists():
        raise BadInput("usage", f"remove {first!r}: check takes the config or the script directly")
    for other in others:
        if is_script(other):
            raise BadInput("usage", f"{other!r} is a script, which must be checked in a call of its own")
        if not (os.path.exists(other) or (other.lower().endswith(SUFFIXES) and "=" not in other)):  # noqa: PTH110
            raise BadInput("usage", f"unexpected argument {other!r} after a config; use --set KEY=VALUE")
    if page is not None:
        raise BadInput("usage", "--html takes a single config")
    found = find_configs(targets, only_configs=only_configs)
    if not (found.configs or only_configs):
        raise BadInput("usage", f"no training config was found among {counted(found.passed_over, 'YAML or JSON file')}")
    return found
