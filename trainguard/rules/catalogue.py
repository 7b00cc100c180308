"""Finds the built-in rules, so that adding one takes a single file."""

import difflib
import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from trainguard import rules
from trainguard.rules.protocol import Rule


@cache
def catalogue() -> dict[str, Rule]:
    """Every built-in rule by id. Files that start with an underscore hold a family's shared code."""
    found = {}
    for module in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        parts = module.name.split(".")
        if len(parts) == 4 and not parts[-1].startswith("_"):
            rule = import_module(module.name).RULE
            found[rule.id] = rule
    return found


def families() -> set[str]:
    return {rule.family for rule in catalogue().values()}


def unknown_rule(name: str, known: Iterable[str]) -> ValueError:
    nearest = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0)
    return ValueError(f"unknown rule {name!r}; did you mean {nearest[0]!r}? `trainguard rules` lists them all")
