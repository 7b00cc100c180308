"""A report as GitHub annotations and as JUnit XML, and the exit status that it leads to."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trainguard.core.findings import Finding, Report
from trainguard.core.wording import short_path
from trainguard.render.text import conclusion, counted, finding_text, printable

PASSED, FAILED, INCOMPLETE = 0, 1, 2
_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_COUNTS = {"failures": "failure", "errors": "error"}


class Exit(NamedTuple):
    status: int
    reason: str


def exit_of(report: Report, *, strict: bool) -> Exit:
    errors, warnings = (sum(each.severity == level for each in report.findings) for level in ("error", "warning"))
    if errors:
        return Exit(FAILED, counted(errors, "error"))
    if strict and warnings:
        return Exit(FAILED, f"{counted(warnings, 'warning')}, and strict is set")
    if report.verdict == "incomplete":
        return Exit(INCOMPLETE, f"the check is incomplete: {report.incomplete_reasons[0]}")
    return Exit(PASSED, "no errors or warnings" if strict else "no errors")


def annotations(report: Report, target: str, keys: Mapping[str, str]) -> list[str]:
    """One workflow command for each finding, and one if the check is incomplete. `keys` locates the config's keys."""
    lines = [
        _command(_LEVELS[each.severity], _place(target, *_locations(each, keys)), each.rule, _body(each))
        for each in report.findings
    ]
    return lines + [_command("error", _place(target, each), "incomplete", each) for each in report.incomplete_reasons]


def junit_suite(report: Report, target: str, keys: Mapping[str, str], *, strict: bool) -> Element:
    """A test case for each finding, and one for the check as a whole."""
    suite = Element("testsuite", name=_xml(target))

    def case(name: str, places: list[str], kind: str, message: str, text: str) -> None:
        file, line = _place(target, *places)
        added = SubElement(suite, "testcase", name=_xml(name), classname=_xml(target), file=_xml(file), line=str(line))
        SubElement(added, kind, {} if kind == "system-out" else {"message": _xml(message)}).text = _xml(text)

    for finding in report.findings:
        fails = finding.severity == "error" or (strict and finding.severity == "warning")
        name = " ".join(filter(None, [finding.rule, finding.split, finding.location]))
        kind = "failure" if fails else "system-out"
        case(name, _locations(finding, keys), kind, finding.message, finding_text(finding))
    reason = next(iter(report.incomplete_reasons), "")
    case("trainguard", [reason], "error" if reason else "system-out", reason, conclusion(report))
    return _counted(suite)


def junit_document(suites: Iterable[Element]) -> str:
    (root := Element("testsuites", name="trainguard")).extend(suites)
    indent(_counted(root))
    return tostring(root, encoding="us-ascii", xml_declaration=True).decode()


def _counted(element: Element) -> Element:
    for name, tag in ({"tests": "testcase"} | _COUNTS).items():
        element.set(name, str(sum(1 for _ in element.iter(tag))))
    return element


def _locations(finding: Finding, keys: Mapping[str, str]) -> list[str]:
    """Its own, then those of the keys that its fix names. A key without an underscore may just be an English word."""
    return [finding.location or "", *(keys[word] for word in re.findall(r"\w+_\w+", finding.fix or "") if word in keys)]


def _place(target: str, *locations: str) -> tuple[str, int]:
    """The first location that is a line in the project, or else the first line of the target."""
    for location in locations:
        if (match := re.match(r"(.+?):(\d+)(:|$)", location)) and os.path.isfile(match[1]):  # noqa: PTH113
            file = short_path(match[1])
            if match[1] == target or not os.path.isabs(file):  # noqa: PTH117
                return file.replace(os.sep, "/"), int(match[2])
    return short_path(target).replace(os.sep, "/"), 1


def _body(finding: Finding) -> str:
    return finding_text(finding).partition(": ")[2]


def _command(level: str, place: tuple[str, int], title: str, message: str) -> str:
    def escaped(text: str, characters: str) -> str:
        return re.sub(f"[{characters}]", lambda match: f"%{ord(match[0]):02X}", printable(text))

    file, name = (escaped(each, "%\n:,") for each in (place[0], f"trainguard ({title})"))
    text = escaped(message, "%\n")
    return f"::{level} title={name},file={file},line={place[1]}::{text}"


def _xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
