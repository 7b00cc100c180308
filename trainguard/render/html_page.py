"""The Jinja templates of the HTML report, and of its short form for a notebook."""

CELL = """<div>
<b style="color: {{ {'pass': '#1a8f46', 'fail': '#e5484d'}.get(tone, '#b7791f') }}">trainguard: {{ headline }}</b>
<span>{{ summary }}</span>
{% if text %}<pre style="white-space: pre-wrap">{{ text }}</pre>{% endif %}
</div>
"""

STYLE = """\
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #59636e; --rule: #d5dae0; --panel: #f5f7f9;
  --error: #c0262d; --warning: #946200; --note: #1464c0; --pass: #17753a; --on: #c9efd2; --bad: #ffd4d2;
  --off: #e6e9ed; }
@media (prefers-color-scheme: dark) { :root { --page: #14171c; --ink: #e4e8ed; --soft: #9aa4b0; --rule: #39414b;
  --panel: #1e232a; --error: #ff7b72; --warning: #e3b341; --note: #6cb2ff; --pass: #56d364; --on: #1b4a2a;
  --bad: #642020; --off: #2b323b; } }
body { max-width: 920px; margin: 2rem auto; padding: 0 1rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0; }
h2 { font-size: 1.2rem; margin: 2rem 0 .7rem; border-bottom: 1px solid var(--rule); }
h3 { font-size: 1rem; margin: 0; }
p { margin: .35rem 0; }
small, dt, footer, .soft { color: var(--soft); font-size: .9rem; font-weight: normal; }
footer { margin-top: 2rem; }
code, .tokens, .evidence { font: 13px/1.7 ui-monospace, Menlo, Consolas, monospace; }
dl { display: grid; grid-template-columns: fit-content(30%) minmax(0, 1fr); gap: .2rem 1rem; margin: .5rem 0;
  align-items: baseline; }
dt { min-width: 4.5rem; }
dd { margin: 0; }
dd, .message, .tokens { white-space: pre-wrap; }
.error, .fail { --tone: var(--error); } .warning, .incomplete { --tone: var(--warning); }
.note { --tone: var(--note); } .pass { --tone: var(--pass); } .limit { --tone: var(--error); }
.weights { --tone: var(--note); } .gradients { --tone: var(--pass); } .optimizer { --tone: var(--warning); }
.activations { --tone: var(--soft); } .part { fill: var(--tone); }
b { color: var(--tone); }
article { margin: .8rem 0; padding: .7rem 1rem; background: var(--panel); border-left: 4px solid var(--tone); }
article:target { outline: 2px solid var(--tone); }
.evidence { border-top: 1px solid var(--rule); padding-top: .4rem; }
.row, figure { margin: 1rem 0; }
.pair { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 1.5rem; }
.sides { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr); gap: 1.5rem; }
.tokens { line-height: 2; }
.tokens i, .key { font-style: normal; display: inline-block; line-height: 1.5; padding: 0 1px; margin-right: 2px;
  border-bottom: 2px solid transparent; unicode-bidi: isolate; }
.trained i, .key.trained { background: var(--on); border-color: var(--pass); font-weight: bold; }
.masked i, .key.masked { background: var(--off); color: var(--soft); }
.input i, .key.input { background: var(--off); border-bottom: 2px dotted var(--soft); }
.padding i, .key.padding { color: var(--soft); border: 1px dashed var(--soft); }
.trained-padding i, .key.trained-padding { background: var(--bad); border: 2px dashed var(--error); font-weight: bold; }
.key { padding: 0 .3rem; }
.border { display: block; margin-top: .3rem; border-top: 2px solid var(--note); color: var(--note); }
svg { width: 100%; height: auto; font-size: 12px; }
svg text { fill: var(--soft); }
.grid { stroke: var(--rule); } .bar, .dot { fill: var(--note); }
polyline { fill: none; stroke: var(--note); stroke-width: 1.5; }
.mark line { stroke: var(--tone); stroke-width: 1.5; stroke-dasharray: 5 3; }
.mark text { fill: var(--tone); font-weight: bold; }
.nonfinite { stroke: var(--error); stroke-width: 2.5; }
.series-0 { --tone: var(--note); } .series-1 { --tone: var(--warning); } .series-2 { --tone: var(--pass); }
.series-3 { --tone: var(--error); } .baseline { --tone: var(--soft); }
.series polyline { stroke: var(--tone); } .series .dot { fill: var(--tone); }
.baseline polyline { stroke-dasharray: 5 3; } .baseline .dot { r: 1.5px; }
.tiles { display: flex; flex-wrap: wrap; gap: .5rem 2.5rem; margin: .5rem 0; } .tiles b { font-size: 1.8rem; }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .15rem 0 .15rem 1.5rem; text-align: right; border-bottom: 1px solid var(--rule); }
th:first-child, td:first-child { padding-left: 0; text-align: left; }
"""

CHART = """\
{% macro chart(c) %}
<figure>
<figcaption><h3>{{ c.title }} <small>{{ c.caption }}
{% if c.nonfinite %} A cross is a value that is NaN or infinite.{% endif %}
{% for name in c.series %}
&ensp;<b class="{{ 'baseline' if name == 'baseline' else 'series-%d'|format(loop.index0) }}">&#9632;</b> {{ name }}
{% endfor %}
</small></h3></figcaption>
<svg viewBox="0 0 {{ box.WIDTH }} {{ box.HEIGHT }}" role="img" aria-label="{{ c.title }}">
{% for y, label in c.y_ticks %}
<path class="grid" d="M{{ box.LEFT }} {{ y }}H{{ box.RIGHT }}"/>
<text x="{{ box.LEFT - 8 }}" y="{{ y }}" dy="4" text-anchor="end">{{ label }}</text>
{% endfor %}
<path class="grid" d="M{{ box.LEFT }} {{ box.BOTTOM }}H{{ box.RIGHT }}"/>
{% for x, label in c.x_ticks %}
<path class="grid" d="M{{ x }} {{ box.BOTTOM }}v5"/>
<text x="{{ x }}" y="{{ box.BOTTOM + 18 }}" text-anchor="middle">{{ label }}</text>
{% endfor %}
<text x="{{ (box.LEFT + box.RIGHT) / 2 }}" y="{{ box.HEIGHT - 4 }}" text-anchor="middle">{{ c.x_name }}</text>
{% for x, y, width, height, tip in c.bars %}
<rect class="bar" x="{{ x }}" y="{{ y }}" width="{{ width }}" height="{{ height }}"><title>{{ tip }}</title></rect>
{% endfor %}
{% for points in c.lines %}<polyline points="{{ points }}"/>{% endfor %}
{% for x, y in c.dots %}<circle class="dot" cx="{{ x }}" cy="{{ y }}" r="2.5"/>{% endfor %}
{% for name, line in c.series.items() %}
<g class="series {{ 'baseline' if name == 'baseline' else 'series-%d'|format(loop.index0) }}">
{% for points in line.lines %}<polyline points="{{ points }}"/>{% endfor %}
{% for x, y in line.dots %}<circle class="dot" cx="{{ x }}" cy="{{ y }}" r="2.5"/>{% endfor %}
</g>
{% endfor %}
{% for x in c.nonfinite %}<path class="nonfinite" d="M{{ x }} {{ box.TOP }}m-5 0l10 10m0-10l-10 10"/>{% endfor %}
{% for mark in c.levels %}
<g class="mark {{ mark.kind }}"><line x1="{{ box.LEFT }}" x2="{{ box.RIGHT }}" y1="{{ mark.at }}" y2="{{ mark.at }}"/>
<text x="{{ box.RIGHT }}" y="{{ mark.at - 5 }}" text-anchor="end">{{ mark.label }}</text></g>
{% endfor %}
{% for mark in c.marks %}
<a class="mark {{ mark.kind }}"{% if mark.link %} href="#{{ mark.link }}"{% endif %}>
<line x1="{{ mark.at }}" x2="{{ mark.at }}" y1="{{ box.TOP - 6 }}" y2="{{ box.BOTTOM }}"/>
<text x="{{ mark.at }}" y="{{ box.TOP - 11 }}"
 text-anchor="{{ 'end' if mark.at > box.RIGHT - 30 else 'middle' }}">{{ mark.label }}</text></a>
{% endfor %}
</svg>
</figure>
{% endmacro %}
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
{% if results and results.tiles %}
<div class="tiles">
{% for name, value in results.tiles.items() %}<div><b>{{ value }}</b><br><small>{{ name }}</small></div>{% endfor %}
</div>
<p class="soft">{{ results.title }}</p>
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

<h2>What the model is taught</h2>
{% if rows %}
<p class="soft">
{% for role, meaning in roles.items() %}
<span class="key {{ role|replace(' ', '-') }}">{{ role }}</span> {{ meaning }}. &ensp;
{% endfor %}
</p>
{% else %}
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
