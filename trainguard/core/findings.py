"""Findings, the report that collects them, and the error that stops a run."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trainguard.core.masking import masked, masked_data
from trainguard.core.report_data import ReportData

Severity = Literal["error", "warning", "note"]
Verdict = Literal["pass", "fail", "incomplete"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
MAX_ROWS = 20
UNFINISHED = "it did not finish"


@dataclass(frozen=True)
class Finding:
    """One diagnosis: what is wrong, where, and how to fix it."""

    rule: str = ""
    severity: Severity = "warning"
    message: str = ""
    fix: str = ""
    step: int | None = None
    ranks: tuple[int, ...] = ()
    split: str | None = None
    rows: tuple[int, ...] = ()
    location: str | None = None
    count: int = 1
    evidence: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"severity must be one of {', '.join(SEVERITIES)}, not {self.severity!r}")
        object.__setattr__(self, "ranks", tuple(self.ranks))
        object.__setattr__(self, "rows", tuple(dict.fromkeys(map(int, self.rows)))[:MAX_ROWS])


class Withdrawal(Finding):
    """The run has recovered. The rule's warning at the same location becomes a note with this message."""


@dataclass(frozen=True)
class Skipped:
    """Something that a rule could not judge, and why."""

    rule: str
    reason: str


class LiveOnly(Skipped):
    """The rule can only be checked during training, so preflight skips it."""


class NotApplicable(Skipped):
    """The job has nothing that the rule is about. It holds only as long as the rule has judged nothing."""


class Unknown(NotApplicable):
    """The rule could not judge this fact. If it judges none, it is skipped for this reason."""


@dataclass
class Accounts:
    """What is known of each rule, beside its findings and its `skipped` entries."""

    judged: set[str] = field(default_factory=set)
    inapplicable: dict[str, str] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    monitored: bool = False
    """Whether every kind of fact was observed, so that a rule without a fact has the reason in its `otherwise`."""
    settled: list[Skipped] = field(default_factory=list)
    """The `skipped` entries that only say how far the last loop got."""
    live_only: set[Skipped] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    """The rules of the families that are listed as skipped for a bug in trainguard."""
    no_input: str = ""
    """Why the remaining rules got no input, if that is known."""
    examined_batches: bool = False
    completed_a_step: bool = False


@dataclass
class Coverage:
    """How much was looked at."""

    batches: int = 0
    tokens: int = 0
    rows: int = 0
    attention_reshapes: int = 0


@dataclass(repr=False)
class Report:
    """Everything known about one run or one preflight."""

    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    _unfinished: str | None = UNFINISHED
    """Why it has not ended."""
    _causes: list[Skipped] = field(default_factory=list)
    """The `skipped` entries that make it incomplete."""
    _silenced: list[tuple[Finding, str]] = field(default_factory=list)
    """The findings that are silenced for this config, each with the place that says so."""
    _summary: dict[str, Any] = field(default_factory=dict)
    _data: ReportData = field(default_factory=ReportData, compare=False)
    _accounts: Accounts = field(default_factory=Accounts)

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity == "error" for finding in self.findings):
            return "fail"
        return "incomplete" if self._reasons() else "pass"

    @property
    def incomplete_reasons(self) -> list[str]:
        """Why the verdict is `incomplete`. Empty for any other verdict."""
        return self._reasons() if self.verdict == "incomplete" else []

    def _reasons(self) -> list[str]:
        reasons = list(dict.fromkeys(entry.reason for entry in self._causes))
        is_explained = bool(reasons) and self._unfinished == UNFINISHED
        return reasons if self._unfinished is None or is_explained else [self._unfinished, *reasons]

    @property
    def checked(self) -> list[str]:
        """The ids of the rules that were judged. One that skipped a part is here only if it has a finding."""
        return sorted((self._accounts.judged - self._with_gaps()) | {finding.rule for finding in self.findings})

    @property
    def not_applicable(self) -> list[Skipped]:
        """The rules that had nothing to judge in this job, each with the reason."""
        others, reasons = {*self.checked, *self._with_gaps()}, self._accounts.inapplicable
        return [Skipped(rule, reasons[rule]) for rule in sorted(reasons.keys() - others)]

    @property
    def results(self) -> dict[str, Any]:
        """What the model has learned, as under `results` in the JSON report. Empty if nothing was measured."""
        from trainguard.render.json_report import report_results

        return report_results(self)

    def _with_gaps(self) -> set[str]:
        return self._accounts.failed | {entry.rule for entry in self.skipped}

    def __repr__(self) -> str:
        from trainguard.render.text import report_text

        return report_text(self, full_list="`report.skipped`")

    def _repr_html_(self) -> str:
        from trainguard.render.html_report import notebook_html

        return notebook_html(self)


def identity(finding: Finding) -> tuple[str, str | None, str | None]:
    """Findings with the same identity are repeats of one."""
    return finding.rule, finding.split, finding.location


def record(report: Report, finding: Finding) -> bool:
    """Add a finding, or count it as a repeat of an earlier one. Returns whether there is something new to say."""
    for index, known in enumerate(report.findings):
        if identity(known) == identity(finding):
            worse = SEVERITIES.index(finding.severity) < SEVERITIES.index(known.severity)
            kept, other = (_without_secrets(finding), known) if worse else (known, finding)
            # A repeat on a rank that is already listed costs the same however many ranks are.
            place = bisect_left(known.ranks, finding.ranks[0]) if finding.ranks else 0
            listed = known.ranks[place : place + len(finding.ranks)] == finding.ranks
            ranks = known.ranks if listed else tuple(sorted({*known.ranks, *finding.ranks}))
            count, rows = known.count + finding.count, kept.rows + other.rows
            report.findings[index] = replace(kept, count=count, ranks=ranks, rows=rows)
            return worse
    report.findings.append(_without_secrets(finding))
    return True


def _without_secrets(finding: Finding) -> Finding:
    """A finding also goes to `on_finding`, and to other processes, which do not know this one's secrets."""
    message, fix, evidence = masked_data((finding.message, finding.fix, dict(finding.evidence)))
    return replace(finding, message=message, fix=fix, evidence=evidence)


def skip(report: Report, rule: str, reason: str, *, incomplete: bool = False) -> bool:
    """List what was not checked. With `incomplete` it should have been, and the verdict says so."""
    entry = Skipped(rule, masked(reason))
    if incomplete and entry not in report._causes:
        report._causes.append(entry)
    if entry in report.skipped:
        return False
    report.skipped.append(entry)
    return True


def summarise(report: Report, name: str, value: Any) -> None:
    """Add to preflight's summary of the job: a text, or a dict of figures. Figures already there take precedence."""
    known = report._summary.get(name)
    report._summary[name] = value | known if isinstance(value, dict) and isinstance(known, dict) else value


def set_ended(report: Report, ended: bool = True, why_not: str = UNFINISHED) -> None:
    report._unfinished = None if ended else why_not


class TrainGuardError(RuntimeError):
    """Raised when a finding of severity `error` stops a run."""

    def __init__(self, message: str = "", findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


TrainGuardError.__module__ = "trainguard"  # Tracebacks show the public name.
