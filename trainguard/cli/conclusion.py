"""How `check` and `verify` end: with the report in the chosen format, its page, and an exit status."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import typer

from trainguard.checks.config.readers.read import read_config
from trainguard.cli import output
from trainguard.cli.options import Format
from trainguard.core.findings import Report, skip
from trainguard.engine.bad_input import BadInput
from trainguard.preflight.discovery import SUFFIXES
from trainguard.render import ci
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.render.text import conclusion, report_text

STRICT = "warnings count as a failure, as strict is set"


@dataclass
class Checked:
    target: str
    strict: bool = False
    report: Report = field(default_factory=Report)
    problem: str | None = None
    """Bad input that no finding explains."""
    has_more_to_say: bool = True

    @property
    def exit(self) -> ci.Exit:
        return ci.exit_of(self.report, strict=self.strict)

    @property
    def fails_by_strict(self) -> bool:
        return self.exit.status == ci.FAILED and self.report.verdict != "fail"

    @property
    def keys(self) -> dict[str, str]:
        """Where each key stands, if the target is a config file."""
        if (path := Path(self.target)).suffix.lower() in SUFFIXES:
            with suppress(BadInput, OSError):
                return read_config(path).places if path.is_file() else {}
        return {}

    def as_json(self, **more: str) -> str:
        return report_json(self.report, **more, exit_status=self.exit.status, exit_reason=self.exit.reason)


def conclude(checked: Checked, form: Format, page: Path | None, *, verbose: bool) -> NoReturn:
    report = checked.report
    report._data.is_strict = checked.strict
    if checked.problem is not None:
        output.problem(checked.problem)
    if page is not None:
        _write_page(report, page)
    if form is Format.json:
        print(checked.as_json())
    elif form is Format.junit:
        print(ci.junit_document([ci.junit_suite(report, checked.target, checked.keys, strict=checked.strict)]))
    elif form is Format.github:
        output.text("\n".join([*ci.annotations(report, checked.target, checked.keys), conclusion(report)]))
    elif checked.has_more_to_say or verbose:
        output.text(report_text(report, verbose=verbose))
    elif "dialect" in report._summary:
        output.text(f"dialect: {report._summary['dialect']}")
    if checked.fails_by_strict:
        output.problem(f"{STRICT} (by --strict, or in pyproject.toml)")
    raise typer.Exit(checked.exit.status)


def _write_page(report: Report, page: Path) -> None:
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(report_html(report), encoding="utf-8")
    except OSError as error:
        output.problem(reason := f"{page} cannot be written: {error.strerror or error}")
        skip(report, "report", reason, incomplete=True)
