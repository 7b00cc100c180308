"""The differences between two runs as plain text and as JSON."""

import json
import os
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from trainguard.core.differences import ComparedRun, Difference, RunDiff
from trainguard.core.masking import masked, masked_data
from trainguard.core.wording import short_path, some
from trainguard.render.json_report import SCHEMA, plain
from trainguard.render.text import counted, printable

MAX_PER_SECTION, MAX_CONSEQUENCES = 12, 6
"""In the terminal. The JSON and the page have all."""
_WIDTH, _MAX_VALUE, _CONTEXT = 100, 240, 60
_LABELS = {"final training loss": "mean train loss, last 25% of steps"}


def diff_text(result: RunDiff) -> str:
    head = [f"{side}: {run_line(run)}" for side, run in (("A", result.a), ("B", result.b))]
    tail = [*result.notes, *(f"not compared: {part}: {why}" for part, why in result.not_compared.items())]
    blocks = [head, list(_changes(result)), list(_consequences(result)), list(_results(result))]
    # The name of a token, a column or a metric may hold a line break.
    lines = ([line.replace("\n", r"\n") for line in block] for block in [*blocks, [*tail, conclusion(result)]])
    return printable("\n\n".join("\n".join(block) for block in lines if block))


def diff_json(result: RunDiff) -> str:
    document = {
        "schema": SCHEMA,
        "a": _run_json(result.a),
        "b": _run_json(result.b),
        "differences": [vars(each) for each in result.differences],
        "results": {name: {"a": a, "b": b} for name, (a, b) in result.results.items()},
        "parting_step": result.parting_step,
        "not_compared": result.not_compared,
        "notes": result.notes,
    }
    return json.dumps(masked_data(plain(document)), indent=2, allow_nan=False)


def conclusion(result: RunDiff) -> str:
    if causes := [f"{'the version of ' * _is_library(each)}{each.name}" for each in changes(result)]:
        return f"{counted(len(causes), 'change')}: {some(causes, 6)}"
    if result.parting_step is None and any(each.name == "steps" for each in result.differences):
        return "only the number of steps differs"
    if result.differences:
        return "only the results differ; look for a change in the code, or for randomness that is not seeded"
    return "no difference in the parts that could be compared" if result.not_compared else "nothing differs"


def _is_library(difference: Difference) -> bool:
    return difference.section == "versions" and difference.name != "git commit"


def changes(result: RunDiff) -> list[Difference]:
    return [each for each in result.differences if each.section != "results" and not each.follows_from]


def consequences(result: RunDiff) -> dict[str, list[Difference]]:
    by_cause: dict[str, list[Difference]] = {}
    for each in result.differences:
        if each.follows_from:
            by_cause.setdefault(each.follows_from, []).append(each)
    return by_cause


def run_line(run: ComparedRun) -> str:
    parts = [run.output and short_path(run.output), "" if run.step is None else f"step {run.step:,}", _when(run.time)]
    return f"{', '.join(filter(None, parts))} ({short_path(run.folder)})"


def parting_line(result: RunDiff) -> str:
    if (step := result.parting_step) is None:
        return ""
    a, b = (dict(run.curves["loss"]) for run in (result.a, result.b))
    line = f"the training losses first differ at step {step:,}: {' and '.join(figures(a[step], b[step]))}"
    unknown = max((each for each in a if each < step and each in b), default=0) + 1
    if unknown == step:
        return line
    steps = f"step {unknown:,}" if unknown == step - 1 else f"steps {unknown:,} to {step - 1:,}"
    return f"{line} ({steps} could not be compared)"


def figures(a: Any, b: Any) -> tuple[str, str]:
    """Four digits, or up to six if that tells them apart."""
    for digits in (4, 5, 6):
        one, other = (f"{x:.{digits}g}" if isinstance(x, float) else "-" if x is None else str(x) for x in (a, b))
        if one != other or a == b:
            break
    return one, other


def values(difference: Difference, limit: int = _MAX_VALUE) -> tuple[str, str]:
    """Both sides, each on one line. Long ones are cut around the first place at which they differ."""
    is_count = difference.name.endswith((" rows", " parameters", " size"))
    a, b = (f"{x:,}" if is_count and type(x) is int else masked(_value_text(x)) for x in (difference.a, difference.b))
    if a == b:
        a, b = (masked(repr(value)) for value in (difference.a, difference.b))
    start = max(len(os.path.commonprefix([a, b])) - _CONTEXT, 0) if max(len(a), len(b)) > limit else 0  # noqa: RUF071
    a, b = (f"{'...' * bool(start)}{x[start : start + limit]}{'...' * (len(x) > start + limit)}" for x in (a, b))
    return a, b


def _value_text(value: Any) -> str:
    if isinstance(value, str):
        is_clear = value == value.strip() and "\n" not in value and re.search(r"\w", value)
        return value if is_clear else json.dumps(value, ensure_ascii=False)
    return json.dumps(plain(value), ensure_ascii=False) if isinstance(value, dict | list | tuple) else str(value)


def _changes(result: RunDiff) -> Iterator[str]:
    shown: dict[str, int] = {}
    for each in changes(result):
        shown[each.section] = shown.get(each.section, 0) + 1
        if shown[each.section] <= MAX_PER_SECTION:
            yield from _lines(each)
    for section, count in shown.items():
        if count > MAX_PER_SECTION:
            yield f"{section}: {count - MAX_PER_SECTION:,} more (--html and --format json list them)"


def _lines(difference: Difference) -> list[str]:
    (a, b), title = values(difference), f"{difference.section}: {difference.name}"
    short, note = title if difference.is_digest else f"{title}: {a} -> {b}", difference.note
    if len(line := f"{short} ({note})" if note else short) <= _WIDTH:
        return [line]
    if len(short) <= _WIDTH:
        return [short, f"  {note}"]
    return [f"{title} ({note})" if note else title, f"  A: {a}", f"  B: {b}"]


def _consequences(result: RunDiff) -> Iterator[str]:
    for cause, effects in consequences(result).items():
        yield f"probably because of the change of {cause}:"
        yield from (f"  {line}" for each in effects[:MAX_CONSEQUENCES] for line in _lines(each))
        if rest := effects[MAX_CONSEQUENCES:]:
            yield f"  also: {some([each.name for each in rest], 6)}"


def _results(result: RunDiff) -> Iterator[str]:
    if result.results:
        rows = [("results", "A", "B")]
        rows += [(f"  {_LABELS.get(name, name)}", *figures(*pair)) for name, pair in result.results.items()]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        yield from (f"{name:{first}}  {a:{second}}  {b}" for name, a, b in rows)
    if line := parting_line(result):
        yield line


def _run_json(run: ComparedRun) -> dict[str, Any]:
    return {"run": run.folder, "output_dir": run.output, "step": run.step, "time": run.time, "command": run.command}


def _when(time: float) -> str:
    try:
        return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
    except (OSError, OverflowError, ValueError):
        return ""
