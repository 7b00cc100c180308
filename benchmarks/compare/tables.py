"""Score the trials, and lay them out as Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from benchmarks.compare.cases import CONTROL, FAULTS, HEALTHY
from benchmarks.compare.tools import PLAIN, TOOLS
from benchmarks.compare.trial import Trial

Trials = Mapping[str, Mapping[str, Trial]]  # by tool, then by case


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def flagged(trial: Trial) -> bool:
    return trial.error is not None or bool(trial.alarms)


def named(case: str, trial: Trial) -> bool:
    messages = [trial.error or "", *(message for _, message in trial.alarms)]
    return any(re.search(FAULTS[case].cause, message, re.IGNORECASE) for message in messages)


def muted(trials: Mapping[str, Trial]) -> dict[str, Trial]:
    """A check that fires on the healthy control is uninformative, so it counts neither for its tool nor against it."""
    noise = dict(trials[CONTROL].alarms)
    return {
        case: replace(trial, alarms=[alarm for alarm in trial.alarms if alarm[0] not in noise])
        for case, trial in trials.items()
    }


def render(raw: Trials) -> str:
    trials = {tool: muted(by_case) for tool, by_case in raw.items()}
    faults = [case for case in FAULTS if case in trials[PLAIN]]
    healthy = [case for case in HEALTHY if case in trials[PLAIN]]

    def changed(tool: str, case: str) -> bool:
        return trials[tool][case].digest != trials[PLAIN][case].digest

    def totals(tool: str) -> list[str]:
        if tool not in trials:
            return [tool, *["absent"] * 4]
        own = trials[tool]
        counts = (
            [flagged(own[case]) for case in faults],
            [named(case, own[case]) for case in faults],
            [flagged(own[case]) for case in healthy],
            [changed(tool, case) for case in healthy],
        )
        return [tool, *(f"{sum(count)} of {len(count)}" for count in counts)]

    def on_fault(tool: str, case: str) -> str:
        trial = trials[tool][case]
        word = "**named**" if named(case, trial) else "flagged" if flagged(trial) else "missed"
        return word if trial.error is None else f"{word} @{trial.updates}"

    def on_recipe(tool: str, case: str) -> str:
        trial = trials[tool][case]
        words = [f"alarm ({code})" for code in dict(trial.alarms)]
        words += ["stopped"] * (trial.error is not None) + ["changed"] * changed(tool, case)
        return ", ".join(words) or "quiet"

    noise = [[tool, code] for tool in raw for code in dict(raw[tool][CONTROL].alarms)]
    return "\n\n".join(
        [
            "## Totals",
            table(["Tool", "Stopped or flagged", "Named", "False alarms", "Healthy runs changed"], map(totals, TOOLS)),
            "## Faults",
            "`@n`: an exception ended the run after n updates.",
            table(
                ["Family", "Fault", *trials],
                (
                    [FAULTS[case].family, case.replace("_", " "), *(on_fault(t, case) for t in trials)]
                    for case in faults
                ),
            ),
            "## Healthy recipes",
            table(["Recipe", *trials], ([f"`{case}`", *(on_recipe(t, case) for t in trials)] for case in healthy)),
            "## Muted checks",
            table(["Tool", "Check that fires on the healthy control"], noise),
        ]
    )
