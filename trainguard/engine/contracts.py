"""Brings what the `layout` helpers find inside a guarded step under the run's settings and into its report."""

from dataclasses import replace
from typing import Any

from trainguard.engine.rule_set import RuleSet
from trainguard.findings import Finding, TrainGuardError


def is_fatal(judge: RuleSet, fact: Any) -> bool:
    levels = (result.severity for result in judge(fact) if isinstance(result, Finding))
    return judge.settings.on_error == "raise" and "error" in levels


def unplaced_findings(judge: RuleSet, error: TrainGuardError) -> list[Finding]:
    """Those that a helper raised. The ledger's own findings have a step or a split."""
    settings = judge.settings
    return [
        replace(finding, severity=settings.severity.get(finding.rule, finding.severity))
        for finding in error.findings
        if finding.step is None and finding.split is None and finding.rule not in settings.ignore
    ]
