"""What a built-in rule is made of.

A rule is a module in a family's folder. The file's name gives the id, and its docstring is the rule's only
documentation: a one-line summary, then the sections in `SECTIONS`. It defines `RULE`. Each of its public functions
judges the type of fact with which its first parameter is annotated:

    RULE = Rule(__name__, __doc__, "error")

    def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
        yield RULE.error("what is wrong", fix="what to do")

The caller fills in a finding's step, split and rank. A rule that is given a fact counts as checked, unless it yields
`RULE.skipped` or `RULE.not_applicable` for it. A function that yields `DONE` is not called again in that run.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from typing import Any, Final, Literal, NamedTuple

from trainguard.core.facts.setup import Setup as Setup
from trainguard.core.findings import SEVERITIES, Finding, NotApplicable, Severity, Skipped, Withdrawal

SECTIONS = ("Why", "Example", "Fix", "Quiet for")

Command = Literal["check", "run", "verify", "inference"]


class _Signal(Enum):
    DONE = "done"


DONE: Final = _Signal.DONE
"""A rule's function yields this, and a monitor's hook returns it, when it need not be called again."""

Findings = Iterator[Finding | Skipped | Literal[_Signal.DONE]]
Check = Callable[..., Findings]


class Need(NamedTuple):
    """A prerequisite of a rule."""

    is_met: Callable[[Setup], object]
    reason: str
    """Why the rule is not applicable without it, such as "there is no tokenizer"."""


class Rule:
    """A rule's id, documentation and options.

    Args:
        state: Makes one object for each run, which the rule's functions get as a third argument.
        needs: If one of these is not met, the rule is not applicable and gets no facts.
        otherwise: Why the rule is not applicable if it gets no fact. A job that fails before its first update skips it.
        commands: Where the rule is expected to run. Elsewhere it is not applicable, unless it gets a fact.
        once: Report a finding once for each location, and do not count its repeats.
        suppressed_by: The rules after whose findings this one's would only be symptoms.
        explains_exception: The rule explains an exception of the run. Its error is then of that exception's type too.
        leaves_batches_valid: Its error cannot make a forward pass fail, so it does not explain one that does.
        judges_weights: A finding with no location is about the weights, so it is outdated once a resumed run is judged.
    """

    def __init__(
        self,
        module: str,
        doc: str | None,
        *severities: Severity,
        state: Callable[[], Any] | None = None,
        needs: tuple[Need, ...] = (),
        otherwise: str = "",
        commands: tuple[Command, ...] = ("check", "run"),
        once: bool = False,
        suppressed_by: tuple[str, ...] = (),
        explains_exception: bool = False,
        leaves_batches_valid: bool = False,
        judges_weights: bool = False,
    ) -> None:
        self.family, name = module.split(".")[2], module.split(".")[-1]
        self.id = name.replace("_", "-")
        self.doc = (doc or "").strip()
        self.severities = tuple(sorted(severities, key=SEVERITIES.index))
        self.state, self.needs, self.otherwise, self.commands = state, needs, otherwise, commands
        self.once, self.suppressed_by, self.explains_exception = once, suppressed_by, explains_exception
        self.leaves_batches_valid, self.judges_weights, self._module = leaves_batches_valid, judges_weights, module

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
