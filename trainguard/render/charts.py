"""The geometry of the HTML report's charts. It makes numbers and labels; the template makes the markup."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

WIDTH, HEIGHT = 880, 230
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 24, 26, HEIGHT - 40
_BINS = 32
_FEW_POINTS = 60


@dataclass(frozen=True)
class Mark:
    """A vertical line."""

    at: float
    label: str
    kind: str
    link: str = ""


@dataclass
class Chart:
    title: str
    caption: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    bars: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    dots: list[tuple[float, float]] = field(default_factory=list)
    nonfinite: list[float] = field(default_factory=list)
    levels: list[Mark] = field(default_factory=list)
    """Horizontal lines."""
    series: dict[str, "Chart"] = field(default_factory=dict)
    """Several curves on the same axes, by their names in the legend. Only their lines and dots are drawn."""


class _Axis:
    def __init__(self, low: float, high: float, start: int, end: int, *, whole: bool = False) -> None:
        if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
            room = 1 if whole else abs(high) / 10 or 1
            low, high = (low if low == 0 else low - room), high + room
        self._low, self._high, self._start, self._end, self._whole = low, high, start, end, whole

    def __call__(self, value: float) -> float:
        return round(self._start + (value - self._low) / (self._high - self._low) * (self._end - self._start), 1)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        least = max((self._high - self._low) / most, 1 if self._whole else 0)
        power = 10.0 ** math.floor(math.log10(least))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        values = [gap * n for n in range(math.ceil(self._low / gap), math.floor(self._high / gap) + 1)]
        return [(self(value), f"{value:,.0f}" if self._whole else f"{value:.6g}") for value in values]


def binned(lengths: Counter[int], limit: int | None) -> tuple[list[float], list[int]]:
    """The edges and heights of a histogram."""
    size = math.ceil(max(*lengths, limit or 0, 1) / _BINS)
    heights = [0] * max(math.ceil(max(lengths) / size), 1)
    for length, count in lengths.items():
        heights[max(length - 1, 0) // size] += count
    return [n * size + 0.5 for n in range(len(heights) + 1)], heights


def histogram(title: str, caption: str, edges: Sequence[float], heights: Sequence[float], limit: int | None) -> Chart:
    x = _Axis(0, max(edges[-1], limit or 0), LEFT, RIGHT, whole=True)
    y = _Axis(0, max(heights), BOTTOM, TOP, whole=True)
    marks = [] if limit is None else [Mark(x(limit), f"limit {limit:,}", "limit")]
    chart = Chart(title, caption, "tokens in a row", x.ticks(10), y.ticks(5), marks)
    for low, high, height in zip(edges, edges[1:], heights, strict=False):
        if height:
            top = min(y(height), BOTTOM - 2)  # One odd row among a million is still seen.
            tip = f"{height:,.0f} with {math.ceil(low):,} to {math.floor(high):,} tokens"
            chart.bars.append((x(low), top, round(max(x(high) - x(low) - 1, 1), 1), round(BOTTOM - top, 1), tip))
    return chart


def curve(
    title: str, caption: str, points: Sequence[tuple[int, float]], marks: Sequence[Mark], limit: float | None = None
) -> Chart:
    """`marks` are at steps. The line is broken where a value is NaN or infinite. With a `limit`, it starts at 0."""
    chart, x, y = _frame(title, caption, points, marks, limit)
    return _drawn(chart, points, x, y)


def overlay(
    title: str, caption: str, lines: Mapping[str, Sequence[tuple[int, float]]], marks: Sequence[Mark] = ()
) -> Chart:
    """Up to four named curves. The one named `baseline` is dashed."""
    chart, x, y = _frame(title, caption, [point for points in lines.values() for point in points], marks, None)
    for name, points in lines.items():
        chart.series[name] = _drawn(Chart(name, "", "", [], [], [], nonfinite=chart.nonfinite), points, x, y)
    return chart


def _frame(
    title: str, caption: str, points: Sequence[tuple[int, float]], marks: Sequence[Mark], limit: float | None
) -> tuple[Chart, _Axis, _Axis]:
    steps = [*(step for step, _ in points), *(mark.at for mark in marks)]
    finite = [value for _, value in points if math.isfinite(value)] or [0.0]
    finite += [0.0, limit] if limit else []
    room = (max(finite) - min(finite)) / 12
    low = min(finite) - room if min(finite) < 0 else max(min(finite) - room, 0)
    x, y = _Axis(min(steps), max(steps), LEFT, RIGHT, whole=True), _Axis(low, max(finite) + room, BOTTOM, TOP)
    placed = [Mark(x(mark.at), mark.label, mark.kind, mark.link) for mark in marks]
    chart = Chart(title, caption, "step", x.ticks(10), y.ticks(6), placed)
    chart.levels = [Mark(y(limit), f"limit {limit:,}", "limit")] if limit else []
    return chart, x, y


def _drawn(chart: Chart, points: Sequence[tuple[int, float]], x: _Axis, y: _Axis) -> Chart:
    for is_finite, group in groupby(points, lambda point: math.isfinite(point[1])):
        if not is_finite:
            chart.nonfinite += [x(step) for step, _ in group]
            continue
        stretch = [(x(step), y(value)) for step, value in group]
        chart.lines.append(" ".join(f"{across},{down}" for across, down in stretch))
        if len(points) <= _FEW_POINTS or len(stretch) == 1:
            chart.dots += stretch
    return chart
