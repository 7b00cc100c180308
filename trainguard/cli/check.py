"""`trainguard check`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli import output
from trainguard.cli.options import CollatorOption, DialectOption, IgnoreOption, OverridesOption
from trainguard.engine.reporter import Reporter
from trainguard.findings import Report
from trainguard.preflight.config import check_config, report_for
from trainguard.preflight.errors import BadInput, EmptySplit, Reported, as_bad_input
from trainguard.render.html_report import report_html
from trainguard.render.text import report_text
from trainguard.settings import listed, resolve

_STATUS = {"pass": 0, "fail": 1, "incomplete": 2}


class Format(StrEnum):
    text = "text"
    json = "json"


def command(
    target: Annotated[
        str, typer.Argument(metavar="CONFIG|SCRIPT.py", help="A YAML or JSON training config, or a training script.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]", help="The script's arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="The target is a module, as in `python -m`.")] = False,
    form: Annotated[Format, typer.Option("--format", help="With json, standard output is one object.")] = Format.text,
    page: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write an HTML report.")] = None,
    ignore: IgnoreOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Warnings fail too.")] = False,
    overrides: OverridesOption = None,
    collator: CollatorOption = None,
    max_rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Look at only N rows a split.")] = None,
    dialect: DialectOption = None,
    launch: Annotated[
        Path | None,
        typer.Option("--accelerate-config", metavar="FILE", help="A launch or DeepSpeed config to check against."),
    ] = None,
    load_weights: Annotated[bool, typer.Option("--load-weights", help="Load the model's real weights.")] = False,
) -> None:
    """Check a training job, without weights or a GPU.

    Options come before a script: all that follows it is the script's.
    Exits 0 on a pass, 1 on any error, and 2 where the check could not be completed.
    """
    if page is not None:
        page = page.absolute()  # A script may change the working directory.
        if os.path.realpath(page) == os.path.realpath(target):
            raise typer.BadParameter("it names the file that is to be checked", param_hint="--html")
    reporter = None
    try:
        with output.stdout_reserved(), as_bad_input("preflight", "the check stopped"):
            reporter = _reporter(ignore)
            quieten_libraries()
            if module or is_script(target):
                for_configs = {"--set": overrides, "--collator": collator, "--dialect": dialect}
                if given := [name for name, value in (for_configs | {"--accelerate-config": launch}).items() if value]:
                    raise BadInput("usage", f"{given[0]} goes with a config, not with a script")
                from trainguard.preflight.script import check_script

                check_script(
                    target,
                    arguments or [],
                    module=module,
                    reporter=reporter,
                    max_rows=max_rows,
                    load_weights=load_weights,
                )
            elif arguments:
                raise BadInput("usage", f"a config takes no arguments, such as {arguments[0]!r}; use --set KEY=VALUE")
            else:
                check_config(
                    Path(target),
                    reporter,
                    overrides=overrides,
                    dialect_name=dialect,
                    collator_name=collator,
                    launch=launch,
                    max_rows=max_rows,
                    load_weights=load_weights,
                )
        report = reporter.report
    except BadInput as problem:
        report = report_for(problem, reporter.report if reporter else None)
        if not (isinstance(problem, EmptySplit | Reported) and report.verdict == "fail"):
            output.problem(str(problem))
        if form is Format.text and not report.findings and len(report.skipped) == 1:
            if "dialect" in report._summary:
                output.text(f"dialect: {report._summary['dialect']}")
            _write_page(report, page)
            raise typer.Exit(_STATUS[report.verdict]) from None

    if form is Format.json:
        output.json(report)
    else:
        output.text(report_text(report))
    _write_page(report, page)
    if strict and report.verdict != "fail" and any(finding.severity == "warning" for finding in report.findings):
        output.problem("there are warnings, and --strict is set")
        raise typer.Exit(_STATUS["fail"])
    raise typer.Exit(_STATUS[report.verdict])


def _write_page(report: Report, page: Path | None) -> None:
    if page is None:
        return
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(report_html(report), encoding="utf-8")
    except OSError as error:
        output.problem(f"{page} cannot be written: {error.strerror or error}")
        raise typer.Exit(_STATUS["fail" if report.verdict == "fail" else "incomplete"]) from None


def is_script(target: str) -> bool:
    return target.lower().endswith(".py")


def _reporter(ignore: list[str] | None) -> Reporter:
    ignored = listed(ignore)
    try:
        return Reporter(resolve(ignore=ignored))
    except ValueError as error:
        raise BadInput("usage", str(error)) from None


def quieten_libraries() -> None:
    if "datasets" not in sys.modules:  # These are read at import.
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("DATASETS_VERBOSITY", "critical")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
