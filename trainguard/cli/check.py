"""`trainguard check`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainguard import settings
from trainguard.cli import output
from trainguard.findings import Report
from trainguard.preflight.config import check_config, report_for
from trainguard.preflight.config_file import read_config
from trainguard.preflight.errors import BadInput, EmptyData, blaming
from trainguard.preflight.user_collator import import_collator
from trainguard.render.text import report_text

_STATUS = {"pass": 0, "fail": 1, "incomplete": 2}


class Format(StrEnum):
    text = "text"
    json = "json"


def command(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML or JSON training config.")],
    form: Annotated[Format, typer.Option("--format", help="With json, standard output is one object.")] = Format.text,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Rule ids or families to skip. Repeat it, or use commas.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Warnings fail too.")] = False,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config.")
    ] = None,
    collator: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Your collator, imported from the working directory.")
    ] = None,
    max_rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Look at only N rows a split.")] = None,
) -> None:
    """Check a training job, without weights or a GPU.

    Exits 0 on a pass, 1 on any error, and 2 where the check could not be completed.
    """
    try:
        with output.stdout_reserved(), blaming("preflight", "the check stopped"):
            report = _check(config, overrides or [], ignore, collator, max_rows)
    except BadInput as problem:
        report = report_for(problem)
        if not isinstance(problem, EmptyData):
            output.problem(str(problem))
            if form is Format.text:
                raise typer.Exit(_STATUS[report.verdict]) from None

    if form is Format.json:
        output.json(report)
    else:
        output.text(report_text(report))
    if strict and report.verdict != "fail" and any(finding.severity == "warning" for finding in report.findings):
        output.problem("there are warnings, and --strict is set")
        raise typer.Exit(_STATUS["fail"])
    raise typer.Exit(_STATUS[report.verdict])


def _check(
    path: Path, overrides: list[str], ignore: list[str] | None, collator: str | None, max_rows: int | None
) -> Report:
    ignored = [name.strip() for names in ignore for name in names.split(",") if name.strip()] if ignore else None
    try:
        settings.resolve(ignore=ignored)
    except ValueError as error:
        raise BadInput("usage", str(error)) from None
    config = read_config(path, overrides)
    if "datasets" not in sys.modules:  # These are read at import.
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("DATASETS_VERBOSITY", "critical")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    found = import_collator(collator) if collator else None
    return check_config(config, collator=found, max_rows=max_rows, ignore=ignored)
