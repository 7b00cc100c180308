"""The report as one HTML file, with no script and nothing to fetch."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from trainguard.core.findings import SEVERITIES, Finding, Report, Skipped
from trainguard.core.report_data import Plan, ReportData, RolloutData
from trainguard.core.wording import in_bytes
from trainguard.render import charts, tokens
from trainguard.render.answers import answer_cards, learned_line
from trainguard.render.html_page import CELL, PAGE
from trainguard.render.json_report import plain, versions
from trainguard.render.plan import plan_lines
from trainguard.render.results import results_section
from trainguard.render.text import (
    by_reason,
    counted,
    details,
    figures_text,
    gaps,
    headline,
    left_to_run,
    occasion,
    printable,
    report_text,
)

MAX_EVIDENCE = 4000
"""Characters of one piece of evidence. The JSON report has all of it."""


def report_html(report: Report) -> str:
    findings = sorted(report.findings, key=lambda finding: SEVERITIES.index(finding.severity))
    data, marks = report._data, _marks(findings)
    job = {"model": data.job.model, "data": data.job.data, "date": f"{data.began:%Y-%m-%d %H:%M %Z}"}
    return template(PAGE).render(
        headline=headline(report),
        tone=_tone(report),
        summary=details(report),
        learned=learned_line(data.learned),
        findings=findings,
        figures={
            name: figures_text(value)
            for name, value in (job | report._summary | plan_lines(data.plan)).items()
            if value
        },
        parts=data.parts,
        results=results_section(data.results, findings, marks),
        answers=answer_cards(data.results),
        memory=_memory_bar(data.plan),
        is_saved_model=bool(data.examined),
        rows=data.rows,
        roles=tokens.roles_in(data.rows),
        histograms=list(_histograms(report)),
        curves=list(_curves(data, marks)),
        rollouts=data.rollouts,
        rewards=list(_rewards(data.rollouts, marks)) if data.rollouts else [],
        skipped=by_reason(gaps(report)),
        later=by_reason(left_to_run(report)),
        inapplicable=by_reason(
            [*report.not_applicable, *(Skipped(each.rule, f"silenced by {by}") for each, by in report._silenced)]
        ),
        checked=report.checked,
        versions=versions(),
    )


def notebook_html(report: Report) -> str:
    """A fragment, which leaves the styles of the page around it alone."""
    text = report_text(report).rpartition("\n")[0].strip()
    return template(CELL).render(headline=headline(report), tone=_tone(report), summary=details(report), text=text)


def _tone(report: Report) -> str:
    return report.verdict if headline(report) == report.verdict else "warning"


@cache
def template(source: str) -> Any:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_safe
    )
    environment.filters |= {"occasion": occasion, "evidence": _evidence, "spelled": tokens.spelled}
    environment.filters |= {"tally": tokens.tally, "side_by_side": tokens.side_by_side}
    return environment.from_string(source, globals={"box": charts})


def _safe(value: Any) -> Any:
    """Control characters and direction overrides are spelled out. The template's own markup passes."""
    return value if hasattr(value, "__html__") else printable(str(value))


def _evidence(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)
    return text if len(text) <= MAX_EVIDENCE else f"{text[:MAX_EVIDENCE]} ..."


def _memory_bar(plan: Plan | None) -> dict[str, Any] | None:
    """Each part's name, size, start and width, and where the device ends, in percent of the bar."""
    if plan is None or plan.memory is None:
        return None
    whole, start, parts = max(plan.memory.peak, plan.device_bytes or 0, 1), 0, []
    for name, size in plan.memory.parts.items():
        parts.append((name, in_bytes(size), round(100 * start / whole, 2), round(100 * size / whole, 2)))
        start += size
    device = plan.device_bytes and (in_bytes(plan.device_bytes), round(100 * plan.device_bytes / whole, 2))
    return {"parts": parts, "device": device}


def _histograms(report: Report) -> Iterator[charts.Chart]:
    data = report._data
    splits = {name: part for name, part in report._summary.items() if isinstance(part, dict) and "histogram" in part}
    for name, figures in splits.items():
        limit, about_limit = _limit(figures["limit"], data.positions, figures["lengths"]["max"])
        edges, heights = figures["histogram"]["edges"], figures["histogram"]["rows"]
        cut = "" if figures["truncated"] is None else f" {figures['truncated']:.0%} of the rows are truncated."
        yield charts.histogram(name, f"{counted(int(sum(heights)), 'row')}. {about_limit}{cut}", edges, heights, limit)
    if data.lengths and not splits:
        limit, about_limit = _limit(data.limit, data.positions, max(data.lengths))
        caption = f"{counted(data.lengths.total(), 'row')} of the first batches, without padding. {about_limit}"
        yield charts.histogram("train", caption, *charts.binned(data.lengths, limit), limit)


def _limit(cut: int | None, positions: int | None, longest: int) -> tuple[int | None, str]:
    """The limit to draw, and a sentence about it. One that is far away would squeeze the rows into a single bar."""
    if cut:
        return cut, f"Rows are truncated at {cut:,} tokens."
    if positions:
        return positions if positions <= 4 * longest else None, f"The model has {positions:,} positions."
    return None, "No limit is known."


def _marks(findings: list[Finding]) -> list[charts.Mark]:
    marks: dict[int, charts.Mark] = {}
    for number, finding in enumerate(findings, 1):
        if (step := finding.step) in marks:
            marks[step] = replace(marks[step], label=f"{marks[step].label} #{number}")
        elif step is not None:
            marks[step] = charts.Mark(step, f"#{number}", finding.severity, f"finding-{number}")
    return list(marks.values())


def _rewards(data: RolloutData, marks: list[charts.Mark]) -> Iterator[charts.Chart]:
    if not (rounds := data.rounds.points):
        return
    steps, flat, lengths, *means = zip(*rounds, strict=True)

    def curve(title: str, caption: str, values: Iterable[float], limit: int | None = None) -> charts.Chart:
        return charts.curve(title, caption, list(zip(steps, values, strict=True)), marks, limit)

    for name, values in zip(data.functions, means, strict=False):
        yield curve(f"Reward: {name}", "Mean for each generation batch, before weighting.", values)
    yield curve("Groups with no advantage", "The share of prompts whose completions all got the same reward.", flat)
    yield curve("Completion length", "Mean for each generation batch, in tokens.", lengths, data.limit)


def _curves(data: ReportData, marks: list[charts.Mark]) -> Iterator[charts.Chart]:
    if points := data.losses.points:
        thinned = len(points) < points[-1][0] - points[0][0] + 1
        caption = "At evenly spaced steps." if thinned else "At each step."
        yield charts.curve("Loss", caption, [(step, loss) for step, loss, _ in points], marks)
    if norms := [(step, norm) for step, _, norm in points if norm is not None]:
        yield charts.curve("Gradient norm", "Before clipping.", norms, marks)
    if rates := data.rates.points:
        yield charts.curve("Learning rate", "First parameter group.", rates, marks)
