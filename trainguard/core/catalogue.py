"""Finds the built-in rules, so that adding one takes a single file."""

import difflib
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path

from trainguard.core.findings import Finding
from trainguard.core.rule import Rule


@cache
def catalogue() -> dict[str, Rule]:
    """Every built-in rule by id. Files that start with an underscore hold a family's shared code."""
    found = {}
    root = Path(__file__).parents[1]
    for path in sorted(root.glob("checks/*/rules/[!_]*.py")):
        rule = import_module(".".join(path.relative_to(root.parent).with_suffix("").parts)).RULE
        found[rule.id] = rule
    return found


def families() -> set[str]:
    return {rule.family for rule in catalogue().values()}


def error_that_may_break_a_pass(findings: Iterable[Finding]) -> str | None:
    """The rule of the first. The job is built without a config's bad keys, so those do not reach the model."""
    for each in findings:
        rule = catalogue().get(each.rule)
        is_harmless = rule is not None and (rule.leaves_batches_valid or (rule.family == "config" and not each.split))
        if each.severity == "error" and not is_harmless:
            return each.rule
    return None


def unknown_rule(name: str, known: Iterable[str]) -> ValueError:
    nearest = difflib.get_close_matches(name, sorted(known), n=1)
    suggestion = f" did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"unknown rule {name!r};{suggestion} `trainguard rules` lists them all")
