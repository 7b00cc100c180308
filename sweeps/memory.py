"""Checks every architecture, and compares its estimated peak memory with that of a real run on the CPU."""

import statistics
import tempfile

import trainguard
from benchmarks.memory import measured_peak
from sweeps import tiny
from sweeps.architectures import crash
from sweeps.runner import Result, sweep, table

STEPS = 4
"""The second epoch has the longest row, and begins with the optimizer's state."""
FAR = 0.15


def examine(name: str) -> Result:
    small = tiny.shrink(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            measured = measured_peak(small.trainer(small.model(), folder, STEPS))
        except Exception as error:
            raise tiny.NotBuilt(f"Trainer fails without the guard: {tiny.one_line(error)}") from error
        try:
            report = trainguard.check(small.trainer(small.model(), folder, STEPS))
        except Exception as error:
            return {"status": "failed", "reason": crash(error)}
    if report.verdict != "pass" or (plan := report._data.plan) is None:
        return {"status": "failed", "reason": f"{report.verdict}: {[found.message for found in report.findings]}"}
    if plan.memory is None:
        return {"status": "not counted", "reason": plan.device}
    return {"status": "counted", "error": plan.memory.peak / measured - 1}


def main() -> int:
    results = [result for result in sweep(examine, "memory", __doc__) if result["status"] != "skipped"]
    if errors := [abs(result["error"]) for result in results if "error" in result]:
        print(f"{len(errors)} of {len(results)} counted; median error {statistics.median(errors):.1%}, ", end="")
        print(f"{sum(error <= 0.05 for error in errors)} within 5%, worst {max(errors):.0%}\n")
    others = [result for result in results if abs(result.get("error", 1)) > FAR]
    rows = ((each["name"], each["status"], each.get("reason") or f"{each['error']:+.0%}") for each in others)
    print(table(("Architecture", "Outcome", "Error or reason"), rows))
    return int(any(result["status"] == "failed" for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
