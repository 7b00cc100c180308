"""The differences between two runs as one HTML file, with their curves laid over each other."""

from trainguard.core.differences import RunDiff
from trainguard.render import charts, diff_text
from trainguard.render.html_parts import CHART, STYLE
from trainguard.render.html_report import template

MAX_CHARTS, MAX_VALUE = 16, 4000

_PAGE = (
    """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>trainguard diff: {{ conclusion }}</title>
<style>"""
    + STYLE
    + """
.runs { width: 100%; table-layout: fixed; }
.runs th, .runs td { padding: .3rem .6rem .3rem 0; text-align: left; vertical-align: top; white-space: pre-wrap; }
.runs code { word-break: break-all; }
</style>
</head>
<body>
"""
    + CHART
    + """
{% macro table(differences) %}
<table class="runs">
<tr><th></th><th>A</th><th>B</th></tr>
{% for each in differences %}
<tr><th><small>{{ each.section }}</small> {{ each.name }}
{%- if each.note and not each.is_digest %}<br><small>{{ each.note }}</small>{% endif %}</th>
{% if each.is_digest %}<td colspan="2">{{ each.note }}</td>
{% else %}{% for value in values(each, limit) %}<td><code>{{ value }}</code></td>{% endfor %}{% endif %}
</tr>
{% endfor %}
</table>
{% endmacro %}
<h1>trainguard diff: {{ conclusion }}</h1>
<dl>
{% for side, line, command in runs %}
<dt>{{ side }}</dt><dd>{{ line }}{% if command %}<br><code class="soft">{{ command }}</code>{% endif %}</dd>
{% endfor %}
</dl>
{% for note in notes %}<p class="soft">{{ note }}</p>{% endfor %}
{% if changes %}<h2>Changes</h2>{{ table(changes) }}{% endif %}
{% for cause, effects in consequences.items() %}
<h2>Probably because of the change of {{ cause }}</h2>{{ table(effects) }}
{% endfor %}
{% if results or curves %}<h2>Results</h2>{% endif %}
{% if results %}
<table class="runs">
<tr><th></th><th>A</th><th>B</th></tr>
{% for name, a, b in results %}<tr><th>{{ name }}</th><td>{{ a }}</td><td>{{ b }}</td></tr>{% endfor %}
</table>
{% endif %}
{% if parting %}<p>{{ parting|capitalize }}.</p>{% endif %}
{% for c in curves %}{{ chart(c) }}{% endfor %}
{% if not_compared %}
<h2>Not compared</h2>
<dl>{% for part, why in not_compared.items() %}<dt>{{ part }}</dt><dd>{{ why }}</dd>{% endfor %}</dl>
{% endif %}
</body>
</html>
"""
)


def diff_html(result: RunDiff) -> str:
    runs = {"A": result.a, "B": result.b}
    return template(_PAGE).render(
        conclusion=diff_text.conclusion(result),
        runs=[(side, diff_text.run_line(run), run.command) for side, run in runs.items()],
        notes=result.notes,
        changes=diff_text.changes(result),
        consequences=diff_text.consequences(result),
        values=diff_text.values,
        limit=MAX_VALUE,
        results=[(name, *diff_text.figures(*pair)) for name, pair in result.results.items()],
        parting=diff_text.parting_line(result),
        curves=[_chart(result, name) for name in list(result.a.curves | result.b.curves)[:MAX_CHARTS]],
        not_compared=result.not_compared,
    )


def _chart(result: RunDiff, name: str) -> charts.Chart:
    series = {side: run.curves.get(name, []) for side, run in (("A", result.a), ("B", result.b))}
    step = result.parting_step if name == "loss" else None
    return charts.overlay(name, "", series, [] if step is None else [charts.Mark(step, "first difference", "warning")])
