"""`trainguard show`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from trainguard.cli import output
from trainguard.cli.check import is_script, quieten_libraries
from trainguard.cli.options import CollatorOption, DialectOption, OverridesOption
from trainguard.engine.reporter import Reporter
from trainguard.preflight.config import check_config, report_for
from trainguard.preflight.errors import BadInput, EmptySplit, Reported, as_bad_input
from trainguard.render.text import finding_text
from trainguard.render.tokens import rows_text
from trainguard.report_data import ReportData, TokenRow
from trainguard.settings import resolve

MAX_ROWS = 1000
# Rows are padded to the longest of their batch, so the last batch that is shown has to be whole.
_REST_OF_BATCH = 256
_NOT_ABOUT_BATCHES = ["layout", "ranks", "run", "update"]


def command(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML or JSON training config.")],
    rows: Annotated[int, typer.Option("--rows", "-n", min=1, max=MAX_ROWS, metavar="N", help="Rows to print.")] = 4,
    overrides: OverridesOption = None,
    collator: CollatorOption = None,
    dialect: DialectOption = None,
) -> None:
    """Print training batches token by token: trained, masked, padding and document borders.

    Exits 0 if rows were printed, and 2 if none could be.
    """
    reporter = Reporter(resolve(ignore=_NOT_ABOUT_BATCHES))
    report = reporter.report
    report._data = ReportData(wanted_rows=rows, abridged=False)
    problem = "the job has no training batch of tokens to show"
    try:
        with output.stdout_reserved(), as_bad_input("preflight", "the batches could not be built"):
            if is_script(config):
                raise BadInput("usage", "show takes a config; for a script, use `trainguard check --html FILE SCRIPT`")
            quieten_libraries()
            check_config(
                Path(config),
                reporter,
                overrides=overrides,
                dialect_name=dialect,
                collator_name=collator,
                max_rows=rows + _REST_OF_BATCH,
            )
    except BadInput as error:
        report_for(error, report)
        if not (isinstance(error, EmptySplit | Reported) and report.verdict == "fail"):
            problem = str(error)

    if report._data.rows:
        _print(report._data.rows)
    for finding in report.findings:
        if finding.severity != "note":
            output.text(f"\n{finding_text(finding)}", stderr=True)
    if not report._data.rows:
        output.problem(problem)
        raise typer.Exit(2)


def _print(rows: list[TokenRow]) -> None:
    console = Console(soft_wrap=True, color_system=None if os.environ.get("NO_COLOR") else "auto")
    if console.encoding.startswith("utf"):
        console.print(rows_text(rows, console.width))
    else:
        output.text(rows_text(rows, console.width, "|").plain)
