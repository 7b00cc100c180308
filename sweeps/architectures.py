"""Trains every architecture for two steps with and without the guard, and checks each alarm by perturbation."""

import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

import trainguard
from sweeps import perturb, tiny
from sweeps.runner import Result, sweep, table

STEPS = 2


def examine(name: str) -> Result:
    small = tiny.shrink(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            plain = small.trainer(small.model(), folder, STEPS)
            plain.train()
        except Exception as error:
            raise tiny.NotBuilt(f"Trainer fails without the guard: {tiny.one_line(error)}") from error
        guarded = small.trainer(small.model(), folder, STEPS)
        callback = trainguard.attach(guarded, on_error="warn")
        try:
            guarded.train()
        except Exception as error:
            return {"status": "crashed", "reason": crash(error)}
    sizes = perturb.leaks(small.model(), small.task, small.batch())
    real = {rule: size for rule, size in sizes.items() if size > perturb.TOLERANCE}
    return {
        "status": "unchanged" if _bits(plain.model) == _bits(guarded.model) else "changed",
        "alarms": [
            {"rule": found.rule, "location": found.location, "message": found.message, "real": found.rule in real}
            for found in callback.report.findings
            if found.severity != "note"
        ],
        "leaks": real,
        "not_judged": {entry.rule: entry.reason for entry in callback.report.skipped},
    }


def crash(error: Exception) -> str:
    """The error, and the last line of trainguard that it passed through."""
    package = Path(trainguard.__file__).parent
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if package in Path(frame.filename).parents]
    where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return tiny.one_line(error) + where


def _bits(model: Any) -> dict[str, bytes]:
    return {name: value.flatten().view(torch.uint8).numpy().tobytes() for name, value in model.state_dict().items()}


def faults(result: Result) -> list[str]:
    """What trainguard did wrong with one architecture."""
    if result["status"] in ("crashed", "changed", "failed"):
        return [f"{result['status']}: {result.get('reason', 'the weights differ')}"]
    return [f"unconfirmed `{alarm['rule']}`" for alarm in result.get("alarms", ()) if not alarm["real"]]


def tables(results: list[Result]) -> str:
    statuses = ("skipped", "unchanged", "changed", "crashed", "failed")
    counts = {task: Counter(r["status"] for r in results if r["name"].startswith(f"{task}/")) for task in tiny.TASKS}
    counts["all"] = Counter(result["status"] for result in results)
    trained = [result for result in results if "leaks" in result]
    not_judged = defaultdict(list)
    for result in trained:
        for rule in result["not_judged"]:
            not_judged[rule].append(result["name"])
    return "\n".join(
        [
            "### Counts\n",
            table(
                ("Task", "Tried", "Skipped", "Same weights", "Changed weights", "Crashed", "Sweep failed"),
                ((task, count.total(), *(count[status] for status in statuses)) for task, count in counts.items()),
            ),
            "### Leaks that perturbation shows\n",
            table(
                ("Architecture", "Leak", "Logits move by", "trainguard"),
                (
                    (result["name"], f"`{rule}`", f"{size:.1e}", _answer(result, rule))
                    for result in trained
                    for rule, size in result["leaks"].items()
                ),
            ),
            "### Crashes, changed weights and unconfirmed alarms\n",
            table(("Architecture", "What"), ((r["name"], "; ".join(faults(r))) for r in results if faults(r))),
            "### Rules that could not judge\n",
            table(
                ("Rule", "Architectures", "For example"),
                ((f"`{rule}`", len(names), ", ".join(names[:4])) for rule, names in sorted(not_judged.items())),
            ),
            "### Skipped architectures\n",
            table(
                ("Architecture", "Why the tiny model does not train, unguarded"),
                ((r["name"], f"`{r['reason'][:110].replace('`', '')}`") for r in results if r["status"] == "skipped"),
            ),
        ]
    )


def _answer(result: Result, rule: str) -> str:
    for alarm in result["alarms"]:
        if alarm["rule"] == rule:
            return f"warns at `{Path(alarm['location'] or 'the model').name}`"
    return "lists the rule as skipped" if rule in result["not_judged"] else "no warning"


def main() -> int:
    results = sweep(examine, "architectures", __doc__)
    print(tables(results))
    return int(any(map(faults, results)))


if __name__ == "__main__":
    raise SystemExit(main())
