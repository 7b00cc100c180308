"""The Jinja templates of the HTML report, and of its short form for a notebook."""

from trainguard.render.html_parts import CHART, STYLE

CELL = """<div>
<b style="color: {{ {'pass': '#1a8f46', 'fail': '#e5484d'}.get(tone, '#b7791f') }}">trainguard: {{ headline }}</b>
<span>{{ summary }}</span>
{% if text %}<pre style="white-space: pre-wrap">{{ text }}</pre>{% endif %}
</div>
"""

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>trainguard: {{ headline }}</title>
<style>
{STYLE}</style>
</head>
<body>
{CHART}{% macro listing(by_reason) %}
{% for reason, rules in by_reason.items() %}
<p><code>{{ rules|join(', ') }}</code><br><span class="soft">{{ reason }}</span></p>
{% endfor %}
{% endmacro %}

<h1>trainguard: <b class="{{ tone }}">{{ headline }}</b></h1>
<p>{{ summary }}</p>
{% if learned %}<p><b>{{ learned[0].upper() ~ learned[1:] }}</b></p>{% endif %}
{% if results and results.tiles %}
<h3 class="result">{{ results.title }}</h3>
<div class="tiles">
{% for name, value in results.tiles.items() %}<div><b>{{ value }}</b><br><small>{{ name }}</small></div>{% endfor %}
</div>
{% endif %}
<dl>{% for name, text in figures.items() %}<dt>{{ name }}</dt><dd>{{ text }}</dd>{% endfor %}</dl>
{% if parts %}
<ol>
{% for part in parts %}
<li>{{ part.began }}: {{ part.kind }}{% if part.resumed_at %}, resumed from step {{ part.resumed_at }}{% endif %};
<b class="{{ part.verdict }}">{{ part.verdict }}</b>; batches: {{ part.batches }}</li>
{% endfor %}
</ol>
{% endif %}

{% if memory %}
<figure>
<svg height="34" role="img" aria-label="Peak memory by part" style="height: 34px">
{% for name, size, start, width in memory.parts %}
<rect class="part {{ name }}" x="{{ start }}%" y="5" width="{{ width }}%" height="24"/>
{% endfor %}
{% if memory.device %}
<g class="mark limit"><line x1="{{ memory.device[1] }}%" x2="{{ memory.device[1] }}%" y1="0" y2="34"/></g>
{% endif %}
</svg>
<figcaption class="soft">
{% for name, size, _, _ in memory.parts %}<b class="{{ name }}">&#9632;</b> {{ name }} {{ size }} &ensp;{% endfor %}
{% if memory.device %}<b class="limit">&#9482;</b> the device, {{ memory.device[0] }}{% endif %}
</figcaption>
</figure>
{% endif %}

<h2>Findings</h2>
{% for finding in findings %}
<article class="{{ finding.severity }}" id="finding-{{ loop.index }}">
<h3><b>#{{ loop.index }} {{ finding.severity }}</b> {{ finding.rule }}</h3>
<p class="message">{{ finding.message }}</p>
<dl>
{% if finding.location %}<dt>where</dt><dd><code>{{ finding.location }}</code></dd>{% endif %}
{% if finding|occasion %}<dt>seen at</dt><dd>{{ finding|occasion }}</dd>{% endif %}
{% if finding.fix %}<dt>fix</dt><dd>{{ finding.fix }}</dd>{% endif %}
</dl>
{% if finding.evidence %}
<dl class="evidence">
{% for name, value in finding.evidence.items() %}<dt>{{ name }}</dt><dd>{{ value|evidence }}</dd>{% endfor %}
</dl>
{% endif %}
</article>
{% else %}
<p>None.</p>
{% endfor %}

{% if results and (results.lines or results.classes or results.charts) %}
<h2>Results</h2>
<dl>{% for name, text in results.lines.items() %}<dt>{{ name }}</dt><dd>{{ text }}</dd>{% endfor %}</dl>
{% if results.classes %}
<table>
<tr><th>class</th><th>targets</th><th>predicted</th><th>precision</th><th>recall</th><th>F1</th></tr>
{% for row in results.classes %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% if results.has_more %}<p class="soft">These are the most common classes. report.json has more.</p>{% endif %}
{% endif %}
{% for c in results.charts %}{{ chart(c) }}{% endfor %}
{% endif %}

{% if answers %}
<h2>Answers</h2>
<p class="soft">With greedy decoding, and without special tokens.</p>
{% for answer in answers %}
<article class="note">
<p class="message soft">{{ answer.prompt }}</p>
<div class="sides">
{% for name, text in answer.sides.items() %}
<div><h3><small>{{ name }}</small></h3><p class="message">{{ text }}</p></div>
{% endfor %}
</div>
</article>
{% endfor %}
{% endif %}

{% if rewards %}
<h2>Rewards</h2>
{% for c in rewards %}{{ chart(c) }}{% endfor %}
{% endif %}
{% if rollouts and rollouts.best %}
<h2>Completions with the highest and lowest rewards</h2>
<p class="soft">If the worse completions are on the left, a reward has the wrong sign or is exploited.</p>
<div class="pair">
{% for title, tone, kept in [("Highest reward", "pass", rollouts.best), ("Lowest reward", "fail", rollouts.worst)] %}
<div><h3>{{ title }}</h3>
{% for sample in kept %}
<article class="{{ tone }}">
<h3><b>{{ '%.4g'|format(sample.total) }}</b> <small>step {{ sample.step }}
{%- for name in rollouts.functions %}; {{ name }} {{ '%.4g'|format(sample.rewards[loop.index0]) }}{% endfor -%}
</small></h3>
<p class="message soft">{{ sample.prompt }}</p>
<p class="message">{{ sample.completion or '(empty)' }}</p>
</article>
{% endfor %}
</div>
{% endfor %}
</div>
{% endif %}

{% if curves %}
<h2>Training curves</h2>
{% for c in curves %}{{ chart(c) }}{% endfor %}
{% endif %}

{% if rows or not is_saved_model %}<h2>What the model is taught</h2>{% endif %}
{% if rows %}
<p class="soft">
{% for role, meaning in roles.items() %}
<span class="key {{ role|replace(' ', '-') }}">{{ role }}</span> {{ meaning }}. &ensp;
{% endfor %}
</p>
{% elif not is_saved_model %}
<p>No batch of tokens reached the label checks.</p>
{% endif %}
{% for group in rows|side_by_side %}
<div class="{{ 'pair' if group|length > 1 else 'single' }}">
{% for row in group %}
<div class="row">
<h3>{{ row.title }} <small>{{ row|tally }}</small></h3>
<div class="tokens">
{%- for span in row.spans %}
{% if not loop.first and span.document != loop.previtem.document %}
<span class="border">document {{ span.document + 1 }}</span>
{%- endif %}
<span class="{{ span.role|replace(' ', '-') }}">
{%- for token in span.tokens %}
{% if token is integer %} {{ token|spelled }} {% else %}
<i title="{{ span.role }}, id {{ token.ids|join(' ') }}">{{ token|spelled }}</i>
{%- endif %}
{% endfor %}
</span>
{%- endfor %}
{% if row.omitted %} {{ row.omitted|spelled }}{% endif %}
</div>
</div>
{% endfor %}
</div>
{% endfor %}

{% if histograms %}
<h2>Lengths</h2>
{% for c in histograms %}{{ chart(c) }}{% endfor %}
{% endif %}

<h2>Not checked</h2>
{% if skipped %}{{ listing(skipped) }}{% else %}<p>No rule was skipped.</p>{% endif %}
{% if later %}<details><summary>Checked only during training</summary>{{ listing(later) }}</details>{% endif %}
{% if inapplicable %}<details><summary>Not applicable</summary>{{ listing(inapplicable) }}</details>{% endif %}

<h2>Checked</h2>
<p><code>{{ checked|join(', ') or 'No rule.' }}</code></p>

<footer>{% for name, version in versions.items() %}{{ name }} {{ version }}{{ "" if loop.last else ", " }}{% endfor %}
</footer>
</body>
</html>
""".replace("{STYLE}", STYLE).replace("{CHART}", CHART)
