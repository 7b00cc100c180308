"""Findings and reports as plain text."""

import os
import re
import shlex
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator

from trainguard.core.findings import MAX_ROWS, SEVERITIES, Finding, Report, Skipped, TrainGuardError
from trainguard.core.masking import masked
from trainguard.render.answers import answer_blocks, figure_lines, learned_line
from trainguard.render.plan import plan_lines
from trainguard.render.results import result_clause

# Control characters and bidirectional overrides: training text must not be able to control a terminal.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INDENT = " " * 9
_SHARES = {"trained": "of tokens in the loss", "padding": "padding", "truncated": "of rows truncated"}
_RESULT_RULES = ("no-better-than-baseline", "worse-than-before")
MAX_LISTED_RULES = 12
_LIVE = "use TrainGuardCallback or `trainguard run` to catch faults that show only then, such as a NaN loss"
_VERBOSE = "`trainguard check --verbose ...`"


def printable(text: str) -> str:
    """All text for a terminal or a page passes through here, which masks secrets too."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), masked(text))


def describe(error: BaseException) -> str:
    """The exception in one bounded line."""
    return f"{type(error).__name__}: {_one_line(str(error))}"


def _one_line(text: str) -> str:
    text = " ".join(masked(text).split())
    return f"{text[:400]}{'...' if len(text) > 400 else ''}"


def command_line(*words: object) -> str:
    """Quoted for this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(list(map(str, words)))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def finding_text(finding: Finding) -> str:
    lines = [f"{finding.severity}[{finding.rule}]: {finding.message}"]
    if where := "\n".join(filter(None, [finding.location, occasion(finding)])):
        lines.append(f"  where: {where}")
    if finding.fix:
        lines.append(f"  fix:   {finding.fix}")
    return printable("\n".join(line.replace("\n", "\n" + _INDENT) for line in lines))


def error_for(findings: Iterable[Finding]) -> TrainGuardError:
    findings = list(findings)
    return TrainGuardError("\n".join(map(finding_text, findings)), findings)


def headline(report: Report) -> str:
    """The verdict. A pass with warnings must not read like one without."""
    if report.verdict == "pass" and any(finding.severity == "warning" for finding in report.findings):
        return f"{'failed' if report._data.is_strict else 'passed'} with {' and '.join(finding_counts(report))}"
    return report.verdict


def finding_counts(report: Report) -> list[str]:
    tally = Counter(finding.severity for finding in report.findings)
    return [counted(tally[level], level) for level in SEVERITIES if tally[level]]


def details(report: Report) -> str:
    """What was found, unless the headline has said it, and how much was looked at."""
    found = ", ".join(finding_counts(report)) if headline(report) == report.verdict else ""
    parts = found if report.findings else "no findings", f"checked {report._data.examined or _amounts(report)}"
    selection = f"select is set: {counted(len(report.checked), 'rule')} checked" if report._data.has_selection else ""
    is_faulted = any(
        finding.severity == "error" or (finding.severity == "warning" and finding.rule in _RESULT_RULES)
        for finding in report.findings
    )
    result = result_clause(report._data.results, is_explained=is_faulted or report._data.learned is not None)
    return "; ".join(filter(None, [*parts, result, selection, _why_incomplete(report)]))


def _amounts(report: Report) -> str:
    """It must not seem to contradict the lines of the splits."""
    seen, splits = report.coverage, [value for value in report._summary.values() if isinstance(value, dict)]
    if splits and not (seen.batches or seen.rows):
        read = sum(split.get("rows") or split.get("compared_rows", 0) for split in splits)
        return f"{counted(read, 'row')}, but no batch" if read else "no batch"
    amounts = [counted(seen.batches, "batch", "batches"), counted(seen.rows, "row")]
    if seen.tokens:
        unpadded = sum(split.get("tokens", 0) for split in splits)
        has_padding = seen.tokens > unpadded and any(split.get("padding") for split in splits)
        amounts.append(counted(seen.tokens, "token") + " including padding" * (has_padding or report._data.has_padding))
    return ", ".join(amounts)


def _why_incomplete(report: Report) -> str:
    """One line of bounded length. The entries under "not checked" have the rest."""
    if not (reasons := report.incomplete_reasons):
        return ""
    more = f" (and {counted(len(reasons) - 1, 'more reason')})" if reasons[1:] else ""
    return f"reason: {_one_line(reasons[0])}{more}"


def summary_line(report: Report) -> str:
    return f"{headline(report)}: {details(report)}"


def conclusion(report: Report) -> str:
    """The last lines of a report. Only `verify` says whether the model has learned."""
    return "\n".join(filter(None, [learned_line(report._data.learned), summary_line(report)]))


def report_text(report: Report, *, verbose: bool = False, full_list: str = _VERBOSE) -> str:
    """`full_list` is where the reader finds the rules that are too many to name."""
    ordered = sorted(report.findings, key=lambda finding: SEVERITIES.index(finding.severity))
    blocks = [*map(printable, answer_blocks(report._data.results, verbose=verbose)), *map(finding_text, ordered)]
    lines = [f"{name}: {figures_text(value)}" for name, value in report._summary.items()]
    lines += [f"{name}: {text}" for name, text in plan_lines(report._data.plan).items() if verbose or name != "assumed"]
    lines += [f"{name}: {text}" for name, text in figure_lines(report._data.results, ordered, verbose=verbose)]
    lines += silenced_lines(report)
    lines += _all_statuses(report) if verbose else _main_statuses(report, full_list)
    return "\n\n".join([*blocks, printable("\n".join([*lines, conclusion(report)]))])


def silenced_lines(report: Report) -> list[str]:
    return list(dict.fromkeys(printable(f"silenced: {each.rule}, by {by}") for each, by in report._silenced))


def _main_statuses(report: Report, full_list: str) -> Iterator[str]:
    if left_to_run(report):
        yield f"during training: {_LIVE}"
    yield from gap_lines(report, full_list)


def gap_lines(report: Report, full_list: str = _VERBOSE) -> Iterator[str]:
    for reason, rules in by_reason(gaps(report)).items():
        names = ", ".join(rules) if len(rules) <= MAX_LISTED_RULES else f"{len(rules)} rules ({full_list} lists them)"
        yield f"not checked: {names}: {reason}"


def _all_statuses(report: Report) -> Iterator[str]:
    if report.checked:
        yield f"checked: {', '.join(report.checked)}"
    groups = {
        "not applicable": report.not_applicable,
        "during training": left_to_run(report),
        "not checked": gaps(report),
    }
    for title, entries in groups.items():
        yield from (f"{title}: {', '.join(rules)}: {reason}" for reason, rules in by_reason(entries).items())


def left_to_run(report: Report) -> list[Skipped]:
    return [entry for entry in report.skipped if entry in report._accounts.live_only]


def gaps(report: Report) -> list[Skipped]:
    """What could have been checked by now, and was not."""
    return [entry for entry in report.skipped if entry not in report._accounts.live_only]


def by_reason(entries: Iterable[Skipped]) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    for entry in entries:
        rules.setdefault(entry.reason, []).append(entry.rule)
    return rules


def figures_text(value: object) -> str:
    """A split's figures, or any other entry of the summary as it is."""
    if not isinstance(value, dict):
        return str(value)
    if not value.keys() & {"rows", "truncated", "duplicates"}:
        return ", ".join(f"{name.replace('_', ' ')} {figure}" for name, figure in value.items())
    rows: int = value.get("rows", 0)
    dropped = value.get("dropped_rows")
    drop = f", after the trainer dropped {dropped:,} of {value['given_rows']:,}" if dropped else ""
    parts = [counted(rows, "row") + drop] if "rows" in value else []
    if "tokens" in value:
        parts.append(counted(value["tokens"], "token"))
        parts.append("lengths " + ", ".join(f"{name} {size:,}" for name, size in value["lengths"].items()))
    measured = dropped and value.get("measured_rows")
    names = _SHARES | ({"truncated": f"of {measured:,} rows truncated"} if measured else {})
    shares = [f"{value[key]:.0%} {words}" for key, words in names.items() if value.get(key) is not None]
    if shares:
        collated: int = value.get("collated_rows", rows)
        parts.append(", ".join(shares) + (f" (in {counted(collated, 'collated row')})" if collated < rows else ""))
    if "duplicates" in value:
        compared = value["compared_rows"]
        sampled = f" (in {counted(compared, 'compared row')})" if compared < rows else ""
        parts.append(f"{value['duplicates']:.0%} duplicate rows{sampled}")
    return "; ".join(parts)


def occasion(finding: Finding) -> str:
    parts = []
    if finding.step is not None:
        parts.append(f"step {finding.step}")
    if finding.ranks:
        parts.append(_listed("rank", finding.ranks))
    if finding.rows:
        noun = "rows such as" if len(finding.rows) >= MAX_ROWS else "rows" if finding.rows[1:] else "row"
        parts.append(f"{finding.split or 'data'} {noun} {' '.join(map(str, sorted(finding.rows)))}")
    elif finding.split:
        parts.append(f"{finding.split} split")
    if finding.count > 1 and finding.step is not None:  # In a check, it would be taken for a number of rows.
        parts.append(f"found {finding.count:,} times")
    return ", ".join(parts)


def _listed(noun: str, numbers: tuple[int, ...]) -> str:
    shown = " ".join(map(str, sorted(numbers)[:20])) + (" ..." if len(numbers) > 20 else "")
    return f"{noun}{'s' if len(numbers) > 1 else ''} {shown}"
