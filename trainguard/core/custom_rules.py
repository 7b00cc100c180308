"""Custom rules."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainguard.core.facts.moments import AtBatch, AtStart, AtStep, Moment
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import SEVERITIES, Finding, Severity
from trainguard.core.rule import Command

_MOMENTS: dict[str, type[Moment]] = {"start": AtStart, "batch": AtBatch, "step": AtStep}
_ID = re.compile(r"[\w.-]+(/[\w.-]+)+")


@dataclass(frozen=True)
class Context:
    batch: Any
    step: int | None
    split: str | None
    tokenizer: Any
    args: Any


Function = Callable[[Context], Iterable[Finding | str] | None]


class CustomRule:
    """Has what `RuleSet` uses of a built-in rule. Calling it calls the user's function."""

    state, needs, otherwise, once = None, (), "", False
    commands: tuple[Command, ...] = ("check", "run")

    def __init__(self, function: Function, name: str, severity: Severity, moment: type[Moment]) -> None:
        functools.update_wrapper(self, function)
        self.id, self.family = name, name.partition("/")[0]
        self.checks = {moment: self._check}
        self._function, self._severity = function, severity

    def __call__(self, context: Context) -> Iterable[Finding | str] | None:
        return self._function(context)

    def __reduce__(self) -> str:
        """Pickled by name, as the function that it replaces would be."""
        return self._function.__qualname__

    def _check(self, moment: Moment, setup: Setup) -> Iterator[Finding]:
        tokenizer = setup.tokenizer.source if setup.tokenizer else None
        results = self._function(Context(moment.batch, moment.step, moment.split, tokenizer, setup.args))
        for result in [results] if isinstance(results, Finding | str) else results or ():
            if not isinstance(result, Finding | str):
                raise TypeError(f"a rule must yield a Finding or a message, not {type(result).__name__}")
            finding = Finding(message=result) if isinstance(result, str) else result
            yield replace(finding, rule=self.id, severity=self._severity, rows=finding.rows or moment.rows)


def rule(name: str, *, severity: Severity = "warning", on: str = "batch") -> Callable[[Function], CustomRule]:
    """Make a function a rule, for `rules=`.

    It is given a context with `batch`, `step`, `split`, `tokenizer` and `args`, and yields a `Finding` or a message for
    each fault. `on` is "start", "batch" or "step". The id must contain a slash, which no built-in id does.
    """
    if not isinstance(name, str) or not _ID.fullmatch(name):
        raise ValueError(f"a rule's id must contain a slash and no spaces, as in 'team/name', not {name!r}")
    if severity not in SEVERITIES:
        raise ValueError(f"severity must be one of {', '.join(SEVERITIES)}, not {severity!r}")
    if on not in _MOMENTS:
        raise ValueError(f"on must be one of {', '.join(_MOMENTS)}, not {on!r}")
    return lambda function: CustomRule(function, name, severity, _MOMENTS[on])
