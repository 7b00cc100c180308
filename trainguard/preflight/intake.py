"""Collects what is found about a job before it has a Trainer."""

from dataclasses import replace
from typing import Any

from trainguard.engine.errors import InternalError
from trainguard.engine.rule_set import RuleSet
from trainguard.facts.setup import Setup
from trainguard.findings import Finding, Report, record, skip
from trainguard.settings import resolve


class Intake:
    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        self.report = Report()
        self._judge = RuleSet(resolve(**settings), Setup())

    def feed(self, fact: Any, split: str | None = None) -> None:
        """Judge a fact, or list a `Skipped`."""
        for result in self._judge(fact):
            if isinstance(result, Finding):
                record(self.report, replace(result, split=result.split or split))
            else:
                skip(self.report, result.rule, result.reason, gap=isinstance(result, InternalError))

    def wants(self, fact_type: type) -> bool:
        return self._judge.wants(fact_type)

    def has_found(self, *rules: str) -> bool:
        """Whether one of these rules has reported an error, so that its symptoms need no finding of their own."""
        return any(finding.rule in rules and finding.severity == "error" for finding in self.report.findings)
