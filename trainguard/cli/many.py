"""`trainguard check` on several configs."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from textwrap import indent
from typing import Any, NamedTuple, NoReturn

import typer

from trainguard.cli import output
from trainguard.cli.conclusion import STRICT, Checked
from trainguard.cli.options import Format
from trainguard.cli.request import Request
from trainguard.engine import progress
from trainguard.engine.bad_input import BadInput
from trainguard.preflight import parallel
from trainguard.preflight.discovery import Found, is_for_a_framework
from trainguard.preflight.frameworks import FRAMEWORKS
from trainguard.render import ci
from trainguard.render.text import (
    counted,
    finding_text,
    gap_lines,
    printable,
    report_text,
    silenced_lines,
    summary_line,
)

_OUTCOMES = {ci.PASSED: "passed", ci.FAILED: "failed", ci.INCOMPLETE: "incomplete"}


class _Shown(NamedTuple):
    """It is made where the config was read, as only that process knows the config's secrets."""

    status: int
    has_warnings: bool
    content: Any


def check_many(found: Found, request: Request, form: Format, *, verbose: bool) -> NoReturn:
    statuses, warned, kept = Counter[int](), 0, {}
    for path, shown in _results(found.configs, request, form, verbose):
        statuses[shown.status] += 1
        warned += shown.has_warnings and shown.status == ci.PASSED
        if form in (Format.text, Format.github):
            output.text(shown.content)
        else:
            kept[path] = shown.content
            progress.show(f"{statuses.total()} of {len(found.configs)} configs are checked")
    if form is Format.json:
        print(json.dumps([json.loads(kept[path]) for path in found.configs], indent=2))
    elif form is Format.junit:
        print(ci.junit_document(kept[path] for path in found.configs))
    outcomes = {status: f"{statuses[status]} {word}" for status, word in _OUTCOMES.items() if statuses[status]}
    outcomes |= {ci.PASSED: f"{outcomes[ci.PASSED]} ({warned} with warnings)"} if warned else {}
    summary = ": ".join(
        filter(None, [f"checked {counted(len(found.configs), 'config')}", ", ".join(outcomes.values())])
    )
    if found.passed_over:
        files = counted(found.passed_over, "file that is not a training config", "files that are not training configs")
        summary += f"; skipped {files}"
    output.text(summary, stderr=form in (Format.json, Format.junit))
    raise typer.Exit(next((status for status in (ci.FAILED, ci.INCOMPLETE) if statuses[status]), ci.PASSED))


def _results(configs: list[str], request: Request, form: Format, verbose: bool) -> Iterator[tuple[str, _Shown]]:
    """A framework sets the libraries up as it imports them, so its configs come before the shared import."""
    work, at_once = partial(_check, request, form, verbose), 1 if request.load_weights else parallel.processes()
    own = [path for path in configs if request.dialect in FRAMEWORKS or is_for_a_framework(path)]
    for paths, shares in ((own, False), ([path for path in configs if path not in own], True)):
        if shares and paths[1:] and parallel.can_share_imports():
            parallel.import_libraries()
        for path, shown in parallel.in_processes(work, paths, at_once):
            if shown is None:
                with request.recording(path) as died:
                    raise BadInput("preflight", "the check stopped: its process was killed")
            yield path, shown or _shown(died, form, verbose)


def _check(request: Request, form: Format, verbose: bool, path: str) -> _Shown:
    with progress.hidden():
        return _shown(request.check_config(path), form, verbose)


def _shown(checked: Checked, form: Format, verbose: bool) -> _Shown:
    report, path = checked.report, checked.target
    report._data.is_strict = checked.strict
    said = f"incomplete: {checked.problem}" if checked.problem and not report.findings else summary_line(report)
    line = printable(f"{path}: {said}{f'; {STRICT}' * checked.fails_by_strict}").replace("\n", "\\n")
    content: Any
    if form is Format.json:
        content = checked.as_json(config=path)
    elif form is Format.junit:
        content = ci.junit_suite(report, path, checked.keys, strict=checked.strict)
    elif form is Format.github:
        content = "\n".join([*ci.annotations(report, path, checked.keys), f"checked {line}"])
    else:
        loud = [finding_text(each) for each in report.findings if each.severity != "note"]
        details = (
            [report_text(report, verbose=True)]
            if verbose
            else [*loud, *silenced_lines(report), *(gap_lines(report) if loud else ())]
        )
        content = line + "".join(f"\n{indent(each, '  ')}" for each in details)
    return _Shown(checked.exit.status, any(each.severity == "warning" for each in report.findings), content)
