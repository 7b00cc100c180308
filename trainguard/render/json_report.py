"""The report as JSON: the format of `check --format json` and of report.json."""

import json
import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from typing import Any

from trainguard.core.findings import Report
from trainguard.core.masking import masked_data
from trainguard.render.plan import plan_json
from trainguard.render.results import results_json

SCHEMA = 1


def report_json(report: Report, **more: Any) -> str:
    return json.dumps(masked_data(plain(report_document(report) | more)), indent=2, allow_nan=False)


def report_results(report: Report) -> dict[str, Any]:
    results = report._data.results
    return dict(masked_data(plain(results_json(results)))) if results else {}


def report_document(report: Report, *, results: bool = True) -> dict[str, Any]:
    measured = results and report._data.results and results_json(report._data.results)
    return {
        "schema": SCHEMA,
        "verdict": report.verdict,
        **({"incomplete_reasons": reasons} if (reasons := report.incomplete_reasons) else {}),
        "findings": [vars(finding) for finding in report.findings],
        **({"silenced": [vars(each) | {"by": by} for each, by in silenced]} if (silenced := report._silenced) else {}),
        "checked": report.checked,
        "not_applicable": [vars(entry) for entry in report.not_applicable],
        "skipped": [vars(entry) for entry in report.skipped],
        "coverage": asdict(report.coverage) | ({"summary": report._summary} if report._summary else {}),
        **({"learned": learned._asdict()} if (learned := report._data.learned) else {}),
        **({"results": measured} if measured else {}),
        **({"plan": plan_json(report._data.plan)} if report._data.plan else {}),
        **({"parts": [part._asdict() for part in report._data.parts]} if report._data.parts else {}),
        "versions": versions(),
    }


def plain(value: Any) -> Any:
    """The value in strict JSON types. NaN and the infinities become strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("trainguard", "torch", "transformers", "accelerate", "datasets", "trl", "peft"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
