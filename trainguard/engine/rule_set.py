"""Hands each fact to the rules that judge its type."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainguard.engine.errors import InternalError, internal_error
from trainguard.facts.setup import Setup
from trainguard.findings import Finding, Skipped
from trainguard.rules.catalogue import catalogue
from trainguard.rules.protocol import Check
from trainguard.settings import Settings

Result = Finding | Skipped | InternalError


class RuleSet:
    def __init__(self, settings: Settings, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self._checks: dict[type, list[tuple[str, Check, tuple[Any, ...]]]] = defaultdict(list)
        rules: list[Any] = [*catalogue().values(), *settings.rules]
        for rule in rules:
            if rule.id not in settings.ignore:
                state = (rule.state(),) if rule.state else ()
                for fact_type, check in rule.checks.items():
                    self._checks[fact_type].append((rule.id, check, state))

    def wants(self, fact_type: type) -> bool:
        """Whether any rule that is on judges such facts, so that they are worth observing."""
        return bool(self._checks.get(fact_type))

    def readers(self, *fact_types: type) -> list[str]:
        """The rules that judge any of these types."""
        return list(dict.fromkeys(entry[0] for fact_type in fact_types for entry in self._checks.get(fact_type, ())))

    def __call__(self, fact: Any) -> Iterator[Result]:
        if isinstance(fact, InternalError | Skipped):
            yield fact
        for rule, check, state in self._checks.get(type(fact), ()):
            try:
                for result in check(fact, self.setup, *state):
                    level = self.settings.severity.get(rule)
                    yield replace(result, severity=level) if level and isinstance(result, Finding) else result
            except Exception as error:
                yield internal_error(rule, error)
