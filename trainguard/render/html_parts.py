"""What the HTML pages share: the style sheet, and the Jinja macro that draws a chart."""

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
.evidence { grid-template-columns: fit-content(50%) minmax(0, 1fr); border-top: 1px solid var(--rule);
  padding-top: .4rem; }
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
.result { margin-top: 1rem; }
.tiles { display: flex; flex-wrap: wrap; gap: .5rem 2.5rem; margin-bottom: 1rem; } .tiles b { font-size: 1.8rem; }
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
