"""Plants five faults in every architecture, and counts how many one guarded step catches."""

import tempfile
from collections import defaultdict
from contextlib import ExitStack

import trainguard
from sweeps import perturb, tiny
from sweeps.architectures import crash
from sweeps.faults import FAULTS, Fault
from sweeps.runner import Result, sweep, table

TARGET = 0.95
NOT_PLANTED = {"outcome": "not planted"}


def examine(name: str) -> Result:
    small = tiny.shrink(name)
    return {"status": "tried", "plants": {title: attempt(small, fault) for title, fault in FAULTS.items()}}


def attempt(small: tiny.Tiny, fault: Fault) -> Result:
    """A plant counts only if the model still trains, and shows the fault where it did not before."""
    # A causal mask hides right padding by itself.
    side = "left" if small.task == "causal" and fault.rule == "padding-leak" else "right"
    batch = small.batch(side)
    with ExitStack() as stack:
        try:
            model = small.model(**{"attn_implementation": fault.attention} if fault.attention else {})
            healthy, old = perturb.logits(model, batch), perturb.leaks(model, small.task, batch)
            stack.enter_context(fault.plant(model, batch))
            moved = perturb.distance(healthy, perturb.logits(model, batch))
            sizes = perturb.leaks(model, small.task, batch)
            loss = model.train()(**small.batch(side)).loss
            loss.backward()
        except Exception as error:
            return {**NOT_PLANTED, "reason": tiny.one_line(error)}
        new = {rule for rule, size in sizes.items() if size > perturb.TOLERANCE >= old[rule]}
        if fault.rule == "reshape-mixes-axes" and moved > perturb.TOLERANCE:
            new.add(fault.rule)
        if fault.rule not in new or not loss.isfinite():
            return NOT_PLANTED
        trainer = small.trainer(model, stack.enter_context(tempfile.TemporaryDirectory()), 1, side)
        callback = trainguard.attach(trainer, on_error="warn")
        try:
            trainer.train()
        except Exception as error:
            return {"outcome": "missed", "reason": f"crash: {crash(error)}"}
    fired = {found.rule for found in callback.report.findings if found.severity != "note"} & new
    if fault.rule in fired:
        return {"outcome": "caught"}
    reasons = [entry.reason for entry in callback.report.skipped if entry.rule == fault.rule]
    reason = f"skipped: {reasons[0]}" if reasons else "silent"
    return {"outcome": "other rule" if fired else "missed", "reason": reason, "size": sizes.get(fault.rule, moved)}


def outcomes(results: list[Result], title: str) -> list[str]:
    """What became of one fault wherever it took effect."""
    found = [result["plants"][title]["outcome"] for result in results if "plants" in result]
    return [outcome for outcome in found if outcome != "not planted"]


def share(found: list[str]) -> float:
    return 1 - found.count("missed") / len(found) if found else 1.0


def tables(results: list[Result]) -> str:
    columns = {title: outcomes(results, title) for title in FAULTS}
    columns["all"] = [outcome for found in columns.values() for outcome in found]
    misses = defaultdict(list)
    for result in results:
        if result["status"] == "failed":
            misses["the sweep failed", result["reason"]].append(result["name"])
        for title, plant in result.get("plants", {}).items():
            if plant["outcome"] == "missed":
                misses[title, plant["reason"]].append(result["name"])
    return "\n".join(
        [
            "### Plants caught\n",
            table(
                ("Fault", "Took effect in", "Caught by its rule", "Only by another leak rule", "Missed", "Caught"),
                (
                    (title, len(found), *map(found.count, ("caught", "other rule", "missed")), f"{share(found):.1%}")
                    for title, found in columns.items()
                    if found
                ),
            ),
            "### Plants missed\n",
            table(
                ("Fault", "trainguard", "Architectures"),
                ((*key, ", ".join(names)) for key, names in sorted(misses.items())),
            ),
        ]
    )


def main() -> int:
    results = sweep(examine, "planted", __doc__)
    print(tables(results))
    failed = any(result["status"] == "failed" for result in results)
    return int(failed or any(share(outcomes(results, title)) < TARGET for title in FAULTS))


if __name__ == "__main__":
    raise SystemExit(main())
