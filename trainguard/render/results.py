"""A model's results as a clause of the summary, as JSON, and as the tables and charts of the page."""

from collections.abc import Iterator, Sequence
from math import inf, isclose, isfinite, nan
from typing import Any

from trainguard.core.findings import Finding
from trainguard.core.results.counts import ClassCounts, TokenCounts
from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.run_length import MIN_LANGUAGE_UPDATES, is_trial, too_short
from trainguard.core.results.scores import MIN_JUDGED_ROWS, Score, f1
from trainguard.core.results.wording import baseline_of, figure, named, rows_of
from trainguard.render import charts
from trainguard.render.answers import figure_lines

MAX_CLASSES, MAX_SHOWN_CLASSES, MAX_METRIC_CHARTS, MAX_LINES = 256, 40, 4, 4
_AT_STEP, _AT_FIRST, _WORSE = "at step", "at first", "worse than the baseline"


def result_clause(results: Results | None, *, is_explained: bool) -> str:
    """Such as `eval accuracy 91.0% (baseline 34.5%)`. With `is_explained`, another line accounts for a poor result."""
    if results is None or (main := results.main) is None or (score := main.score) is None:
        return ""
    if (whole := results.whole) is not None and (score := whole.score or score).constant is not None:
        return f"{whole.split} {named(score)} on {score.rows:,} rows (baseline {figure(score.name, score.constant)})"
    figures = {name: figure(score.name, value) for name, value in _beside(results, main).items()}
    parts = {name: f"{x} {name}" if name.startswith(_AT_STEP) else f"{name} {x}" for name, x in figures.items()}
    clause = f"{main.split} {named(score)}"
    if main.split == TRAIN and score.name == "loss" and "examined" not in results.figures:
        clause = f"mean {clause} in the last steps"
        if _AT_FIRST in parts and results.step > 1:
            parts[_AT_FIRST] = f"{figures[_AT_FIRST]} in the first two"
    elif score.name != "loss" and score.rows < MIN_JUDGED_ROWS:
        clause += f" on only {score.rows} row{'' if score.rows == 1 else 's'}"
    clause += f" ({', '.join(parts.values())})" if parts else ""
    if not score.is_loss_above_baseline:
        return clause
    return f"{clause}, {_WORSE if is_explained else _why_not_faulted(results, score)}"


def _why_not_faulted(results: Results, score: Score) -> str:
    """What keeps a loss above the baseline from being a finding."""
    if is_trial(results):
        return f"still {_WORSE}, but {too_short(results)}"
    if (score.gain or 0) > 0:  # The gain allows for a sample's entropy being too low.
        return "within the baseline's margin of error"
    if _beats_baseline(results.current(TRAIN)):
        return f"{_WORSE}, unlike the training loss"
    was_better = any(_beats_baseline(each) for known in results.splits.values() for each in known)
    if was_better or (results.first_loss or inf) < (score.constant or 0) or results.step >= MIN_LANGUAGE_UPDATES:
        return _WORSE
    return f"still {_WORSE}, so it has not learned the task yet: train longer, or tune the learning rate"


def _beats_baseline(measurement: Measurement | None) -> bool:
    score = measurement.score if measurement else None
    return score is not None and score.name == "loss" and score.value < (score.constant or 0)


def _beside(results: Results, main: Measurement) -> dict[str, float]:
    assert main.score is not None
    base = results.base.score.value if results.base and results.base.score else None
    step, first = _first(results, main) if main.score.name == "loss" else (0, None)
    figures = {
        "base model": base,
        f"{_AT_STEP} {step:,}" if step else _AT_FIRST: first,
        "baseline": main.score.constant,
    }
    return {name: value for name, value in figures.items() if value is not None}


def _first(results: Results, main: Measurement) -> tuple[int, float | None]:
    """Its step and value. On the same split, as training and evaluation losses differ."""
    assert main.score is not None
    if main.split == TRAIN and main.score.name == "loss" and results.first_loss is not None:
        return 0, results.first_loss
    first = next(each for each in results.splits[main.split] if each.score)
    return first.step, None if first is main or first.score is None else first.score.value


def results_json(results: Results) -> dict[str, Any]:
    """Empty if nothing was measured."""
    if not (results.splits or results.answers or results.figures):
        return {}
    main, document = results.main, dict[str, Any]()
    if main and main.score:
        base = results.base and results.base.score
        document = {"task": main.score.task, "metric": main.score.name, "split": main.split, "step": main.step}
        document |= {"rows": main.score.rows, "trained": main.score.value, "baseline": main.score.constant}
        document |= {"base": base and base.value, "first": _first(results, main)[1], "gain": main.score.gain}
        document |= {"classes": _classes(results, main, MAX_CLASSES)}
    curves = {split: [_point(each) for each in known] for split, known in results.splits.items()}
    extras = {"base_model": results.base and _point(results.base), "answers": [vars(each) for each in results.answers]}
    return document | {"curves": curves} | {name: value for name, value in extras.items() if value} | results.figures


def _point(measurement: Measurement) -> dict[str, Any]:
    point: dict[str, Any] = {"step": measurement.step, "loss": measurement.loss}
    if score := measurement.score:
        point |= {"rows": score.rows, "value": score.value, "baseline": score.constant}
    if isinstance(counts := measurement.counts, TokenCounts) and counts.correct is not None and counts.tokens:
        point["token_accuracy"] = counts.correct / counts.tokens
    return point | ({"metrics": dict(measurement.metrics)} if measurement.metrics else {})


def _classes(results: Results, main: Measurement, most: int) -> list[dict[str, Any]]:
    """The most common ones, in the order of their ids."""
    if not isinstance(counts := main.counts, ClassCounts) or counts.task == "spans":
        return []
    seen = [index for index, targets in enumerate(counts.targets) if targets or counts.predicted[index]]
    rows = []
    for index in sorted(sorted(seen, key=lambda index: -counts.targets[index])[:most]):
        correct, targets, predicted = counts.correct[index], counts.targets[index], counts.predicted[index]
        row = {"name": results.class_name(index), "targets": targets, "predicted": predicted}
        precision, recall = (correct / total if total else None for total in (predicted, targets))
        rows.append(row | {"precision": precision, "recall": recall, "f1": f1(correct, targets, predicted)})
    return rows


def results_section(
    results: Results | None, findings: Sequence[Finding], marks: Sequence[charts.Mark]
) -> dict[str, Any] | None:
    """For the page: the result, each split beside its baseline, the classes and the curves."""
    if results is None or not (results.splits or results.figures):
        return None
    main, lines, tiles = results.main, dict[str, Any](), {}
    if main and (score := main.score):
        figures = {"trained model": score.value} | _beside(results, main)
        titles = {"baseline": f"baseline: {baseline_of(score)}"}
        tiles = {titles.get(name, name): figure(score.name, value) for name, value in figures.items()}
    for split in results.splits:
        if each := results.current(split):
            lines[split] = _line(each, shown=each is main)
    lines |= dict(figure_lines(results, findings, verbose=True))
    classes = _classes(results, main, MAX_SHOWN_CLASSES) if main else []
    return {
        "title": main and main.score and f"{_title(main.score.name)} on {rows_of(main)}, at step {main.step:,}",
        "tiles": tiles,
        "lines": {name: line for name, line in lines.items() if line not in ("", None)},
        "classes": [list(map(_cell, row.values())) for row in classes],
        "has_more": main and len(_classes(results, main, MAX_SHOWN_CLASSES + 1)) > len(classes),
        "charts": list(_curves(results, marks)),
    }


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else value


def _line(measurement: Measurement, *, shown: bool) -> str:
    score, parts = measurement.score, []
    if score and not shown:
        baseline = "" if score.constant is None else f" (baseline {figure(score.name, score.constant)})"
        parts.append(f"{named(score)}{baseline} on {rows_of(measurement)}")
    if measurement.loss is not None and not (score and score.name == "loss"):
        parts.append(f"loss {measurement.loss:.3g}")
    if metrics := ", ".join(f"{name} {value:.4g}" for name, value in measurement.metrics.items()):
        parts.append(f"logged metrics: {metrics}")
    return "; ".join(parts)


def _curves(results: Results, marks: Sequence[charts.Mark]) -> Iterator[charts.Chart]:
    held_out = results.held_out[: MAX_LINES - 2]
    if results.kept_step is not None and results.kept_step != results.step:
        marks = [*marks, charts.Mark(results.kept_step, "kept", "pass")]

    def chart(title: str, caption: str, lines: dict[str, list[tuple[int, float]]]) -> list[charts.Chart]:
        lines = {name: points for name, points in lines.items() if points}
        is_curve = any(sum(isfinite(value) for _, value in points) > 1 for points in lines.values())
        return [charts.overlay(title, caption, lines, marks)] if is_curve else []

    if (main := results.main) and main.score:
        splits = [split for split in (*held_out, TRAIN) if split in results.splits]
        lines = {split: [(m.step, m.score.value) for m in results.splits[split] if m.score] for split in splits}
        constants = ((each.step, each.score.constant) for each in results.splits[main.split] if each.score)
        lines["baseline"] = [(step, constant) for step, constant in constants if constant is not None]
        caption = "Counted by trainguard. Training figures are from sampled batches."
        yield from chart(_title(main.score.name), caption, lines)
    if not (main and main.score and main.score.name == "loss"):
        losses = {split: [(m.step, m.loss) for m in results.splits[split] if m.loss is not None] for split in held_out}
        yield from chart("Evaluation loss", "", losses)
    names = dict.fromkeys(name for split in held_out for name in results.splits[split][-1].metrics)
    for name in list(names)[:MAX_METRIC_CHARTS]:
        values = {s: [(m.step, m.metrics[name]) for m in results.splits[s] if name in m.metrics] for s in held_out}
        if not all(_is_counted(m, name) for split in held_out for m in results.splits[split]):
            yield from chart(f"Metric: {name}", "As the run logged it.", values)


def _is_counted(measurement: Measurement, metric: str) -> bool:
    """Whether the run's metric is the figure that is already drawn."""
    score = measurement.score
    return score is not None and isclose(score.value, measurement.metrics.get(metric, nan), rel_tol=1e-6)


def _title(name: str) -> str:
    return name[:1].upper() + name[1:]
