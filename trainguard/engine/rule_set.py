"""Hands each fact to the rules that judge its type."""

from dataclasses import replace
from typing import Any

from trainguard.core.catalogue import catalogue
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import ENOUGH, Finding, Skipped
from trainguard.core.rule import Check
from trainguard.core.settings import Settings
from trainguard.engine.errors import internal_error


class RuleSet:
    """The rules that are on, with their state for one run."""

    def __init__(self, settings: Settings) -> None:
        self._severity = settings.severity
        self.unproven: set[str] = set()
        """The rules whose facts may be wrong, as a library lacks a name that is read. Their errors become warnings."""
        self._checks: dict[type, list[tuple[str, Check, tuple[Any, ...]]]] = {}
        rules: list[Any] = [*catalogue().values(), *settings.rules]
        for rule in rules:
            if rule.id not in settings.ignore:
                state = (rule.state(),) if rule.state else ()
                for fact_type, check in rule.checks.items():
                    self._checks.setdefault(fact_type, []).append((rule.id, check, state))
        self.by_fact = {fact_type: frozenset(self.readers(fact_type)) for fact_type in self._checks}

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
                    if result is ENOUGH:
                        self._checks[type(fact)] = [each for each in self._checks[type(fact)] if each[0] != rule]
                        self.by_fact[type(fact)] -= {rule}
                        break
                    level = self._severity.get(rule)
                    if rule in self.unproven and (level or getattr(result, "severity", None)) == "error":
                        level = "warning"
                    results.append(replace(result, severity=level) if level and isinstance(result, Finding) else result)
            except Exception as error:
                results.append(internal_error(rule, error))
        return results
