"""Folds what several ranks say into one report."""

from bisect import bisect_left
from dataclasses import replace

from trainguard.findings import Finding, Report, record


def key(finding: Finding) -> tuple[str, str | None, str | None]:
    return finding.rule, finding.split, finding.location


def fold(report: Report, finding: Finding) -> bool:
    """As `record`, but a repeat on a rank that is already listed costs the same however many ranks are."""
    for index, known in enumerate(report.findings):
        if key(known) == key(finding) and known.severity == finding.severity and len(finding.ranks) == 1:
            place = bisect_left(known.ranks, finding.ranks[0])
            if known.ranks[place : place + 1] == finding.ranks:
                count, rows = known.count + finding.count, known.rows + finding.rows
                report.findings[index] = replace(known, count=count, rows=rows)
                return False
    return record(report, finding)
