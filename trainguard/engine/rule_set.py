"""Hands each fact to the rules that judge its type."""

from dataclasses import replace
from typing import Any

from trainguard.core.catalogue import catalogue
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Finding, NotApplicable, Skipped, Withdrawal
from trainguard.core.rule import DONE, Check
from trainguard.core.settings import Settings
from trainguard.engine.errors import custom_rule_error, internal_error


class RuleSet:
    """The rules that are on, with their state for one run."""

    def __init__(self, settings: Settings) -> None:
        self._severity = settings.severity
        self.unproven: set[str] = set()
        """The rules whose facts may be wrong, as a library lacks a name that is read. Their errors become warnings."""
        self.on: dict[str, Any] = {
            name: rule for name, rule in settings.all_rules.items() if name not in settings.ignore
        }
        self._states = {name: (rule.state(),) if rule.state else () for name, rule in self.on.items()}
        self._done: set[tuple[str, type]] = set()
        self._given: dict[tuple[str, str | None], tuple[type, str]] = {}
        """For rules with `once`: the kind and severity of the latest finding at each location."""
        self.unmet: dict[str, str] = {}
        """The rules whose prerequisites the job does not meet, each with the reason."""
        self._index()

    def apply_prerequisites(self, setup: Setup) -> list[NotApplicable]:
        """From now on, a rule whose `needs` are not met gets no facts."""
        unmet = [(name, need) for name, rule in self.on.items() for need in rule.needs if not need.is_met(setup)]
        self.unmet = {name: need.reason for name, need in reversed(unmet)}
        self._index()
        return [NotApplicable(name, reason) for name, reason in self.unmet.items()]

    def readers(self, *fact_types: type) -> list[str]:
        """The rules that judge any of these types."""
        return list(dict.fromkeys(entry[0] for fact_type in fact_types for entry in self._checks.get(fact_type, ())))

    def judge(self, fact: Any, setup: Setup, only: str | None = None) -> list[Finding | Skipped]:
        if isinstance(fact, Skipped):
            return [fact]
        results: list[Finding | Skipped] = []
        for rule, check, state in self._checks.get(type(fact), ()):
            try:
                for result in check(fact, setup, *state) if only in (None, rule) else ():
                    if result is DONE:
                        self._retire(rule, type(fact))
                        break
                    level = self._severity.get(rule)
                    if rule in self.unproven and (level or getattr(result, "severity", None)) == "error":
                        level = "warning"
                    results.append(replace(result, severity=level) if level and isinstance(result, Finding) else result)
            except Exception as error:
                results.append((internal_error if rule in catalogue() else custom_rule_error)(rule, error))
        return results

    def is_repeat(self, finding: Finding) -> bool:
        """Whether a rule with `once` has just said the same at this location. A withdrawal needs a finding first."""
        if finding.rule not in self.on or not self.on[finding.rule].once:
            return False
        key, kind = (finding.rule, finding.location), (type(finding), finding.severity)
        if self._given.get(key, kind if isinstance(finding, Withdrawal) else None) == kind:
            return True
        self._given[key] = kind
        return False

    def _retire(self, rule: str, fact_type: type) -> None:
        self._done.add((rule, fact_type))
        self._checks[fact_type] = [each for each in self._checks[fact_type] if each[0] != rule]
        self.by_fact[fact_type] -= {rule}

    def _index(self) -> None:
        self._checks: dict[type, list[tuple[str, Check, tuple[Any, ...]]]] = {}
        for name, rule in self.on.items():
            for fact_type, check in rule.checks.items():
                if name not in self.unmet and (name, fact_type) not in self._done:
                    self._checks.setdefault(fact_type, []).append((name, check, self._states[name]))
        self.by_fact = {fact_type: frozenset(self.readers(fact_type)) for fact_type in self._checks}
