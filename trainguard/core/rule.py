"""What a built-in rule is made of.

A rule is a module in a family's folder. The file's name gives the id, and its docstring is the rule's only
documentation: a one-line summary, then the sections in `SECTIONS`. It defines `RULE`. Each of its public functions
judges the type of fact with which its first parameter is annotated:

    RULE = Rule(__name__, __doc__, "error")

    def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
        yield RULE.error("what is wrong", fix="what to do")

A rule that must remember passes `state=SomeClass`; its functions then get one instance a run as a third argument.
`suppressed_by` names the rules after whose findings this one's would only be symptoms. The step, split and rank
of a finding are filled in by the caller.

A rule that is given a fact counts as checked, unless it yields `RULE.skipped` or `RULE.not_applicable` for it. A
function that yields `ENOUGH` is not called again in that run.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from trainguard.core.facts.setup import Setup as Setup
from trainguard.core.findings import ENOUGH as ENOUGH
from trainguard.core.findings import Finding, NotApplicable, Severity, Skipped, Withdrawal

SECTIONS = ("Why", "Example", "Fix", "Quiet for")

Findings = Iterator[Finding | Skipped]
Check = Callable[..., Iterable[Finding | Skipped]]


class Rule:
    def __init__(
        self,
        module: str,
        doc: str | None,
        *severities: Severity,
        state: Callable[[], Any] | None = None,
        suppressed_by: tuple[str, ...] = (),
    ) -> None:
        self.family, name = module.split(".")[2], module.split(".")[-1]
        self.id = name.replace("_", "-")
        self.doc = (doc or "").strip()
        self.severities = severities
        self.state, self.suppressed_by = state, suppressed_by
        self._module = module

    @property
    def summary(self) -> str:
        return self.doc.partition("\n")[0]

    @cached_property
    def checks(self) -> dict[type, Check]:
        """The module's public functions, by the type of fact that each judges."""
        return {
            next(iter(inspect.get_annotations(function).values())): function
            for name, function in inspect.getmembers(sys.modules[self._module], inspect.isfunction)
            if function.__module__ == self._module and not name.startswith("_")
        }

    def finding(self, severity: Severity, message: str, *, fix: str, **fields: Any) -> Finding:
        return Finding(self.id, severity, message, fix, **fields)

    def error(self, message: str, *, fix: str, **fields: Any) -> Finding:
        return self.finding("error", message, fix=fix, **fields)

    def warning(self, message: str, *, fix: str, **fields: Any) -> Finding:
        return self.finding("warning", message, fix=fix, **fields)

    def note(self, message: str, *, fix: str, **fields: Any) -> Finding:
        return self.finding("note", message, fix=fix, **fields)

    def withdrawal(self, message: str, location: str | None) -> Finding:
        return Withdrawal(self.id, "note", message, location=location)

    def skipped(self, reason: str) -> Skipped:
        return Skipped(self.id, reason)

    def not_applicable(self, reason: str) -> NotApplicable:
        return NotApplicable(self.id, reason)
