"""Findings and verdicts for places that must get no training text.

A message, a fix, a location or a reason may quote a row or an exception, and a custom rule can put text into any field.
So only the ids and summaries of rules, numbers and the names that the user gave the run are used here.
"""

import re
from pathlib import Path

from trainguard.core.catalogue import catalogue
from trainguard.core.findings import Finding, Report, TrainGuardError
from trainguard.render.text import counted, finding_counts, headline, occasion, printable

_SPLITS = ("train", "eval", "test")
_LONGEST_NAME = 300
# Chat tools also turn a plain `@name`, `[text](address)`, `scheme://` or `example.com` into a mention or a link.
_ACTIVE = re.compile(r"@|\](?=\()|:(?=//)|(?<=\w)\.(?=[^\W\d_]{2})")
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def finding_summary(finding: Finding) -> str:
    rule = catalogue().get(finding.rule)
    line = f"{finding.severity}[{finding.rule}]: {rule.summary.removesuffix('.') if rule else 'From a custom rule'}"
    return f"{line} ({where})" if (where := _occasion(finding)) else line


def finding_alert(finding: Finding, run: str, folder: Path | None) -> str:
    line = finding_summary(finding)
    return _alert((line if finding.rule in catalogue() else _inert(line)).translate(_ESCAPES), run, folder)


def verdict_alert(report: Report, error: BaseException | None, step: int, run: str, folder: Path | None) -> str:
    verdict = "incomplete" if error is not None and report.verdict == "pass" else headline(report)
    found = ", ".join(finding_counts(report)) or "no findings"
    opening = f"{verdict}: {found};" if verdict in (report.verdict, "incomplete") else f"{verdict}:"
    ending = "ended" if error is None else "stopped by trainguard"
    if error is not None and not isinstance(error, TrainGuardError):
        ending = f"interrupted by {_quoted(type(error).__name__)}"
    return _alert(f"{opening} {ending} after {counted(step, 'step')}", run, folder)


def killed_alert(run: str, folder: Path | None, *, has_error: bool) -> str:
    verdict = "fail" if has_error else "incomplete"
    return _alert(f"{verdict}: the process ended before the run did, so it was killed or has crashed", run, folder)


def _occasion(finding: Finding) -> str:
    step, split = finding.step if type(finding.step) is int else None, finding.split
    ranks = tuple(rank for rank in finding.ranks if type(rank) is int)
    return occasion(Finding(step=step, ranks=ranks, split=split if split in _SPLITS else None))


def _alert(line: str, run: str, folder: Path | None) -> str:
    report = "" if folder is None else f"; report in {_quoted(str(folder))}"
    return f"trainguard {line}\nRun {_quoted(run)}{report}"


def _quoted(name: str) -> str:
    name = " ".join(printable(name).replace("`", "'").splitlines())
    name = name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
    return f"`{_inert(name).translate(_ESCAPES)}`"


def _inert(text: str) -> str:
    return _ACTIVE.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)
