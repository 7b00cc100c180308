"""Lets the public helpers speak through the rules, outside any run."""

from typing import Any

from trainguard.facts.setup import Setup
from trainguard.findings import Finding
from trainguard.render.text import error_for
from trainguard.rules.catalogue import catalogue


def raise_for(fact: Any, cause: BaseException | None = None) -> None:
    """Judge one fact, and raise `TrainGuardError` for its errors. Returns if there are none."""
    errors = [
        result
        for rule in catalogue().values()
        if (check := rule.checks.get(type(fact))) is not None
        for result in check(fact, Setup(), *((rule.state(),) if rule.state else ()))
        if isinstance(result, Finding) and result.severity == "error"
    ]
    if errors:
        raise error_for(errors) from cause
