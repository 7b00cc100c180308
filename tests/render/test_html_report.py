import html
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
from transformers import Trainer

import trainguard
from tests import kit
from trainguard import Finding, Report
from trainguard.checks.labels.monitors import samples
from trainguard.core.findings import Skipped
from trainguard.core.report_data import Span, Token, TokenRow
from trainguard.engine import report_files
from trainguard.render import charts
from trainguard.render.html_report import report_html

MARKUP = "</script></title></style>\"'><img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}"


def page_in(folder):
    return (kit.run_folder(folder) / "report.html").read_text()


def tokens_of(page, role):
    return [html.unescape(text).strip() for text in re.findall(f'<i title="{role}, id [^"]*">(.*?)</i>', page)]


def test_a_healthy_run_leaves_its_rows_curves_and_lengths(tmp_path):
    data = kit.rows()
    report = kit.train(kit.trainer(tmp_path, data=data, processing_class=kit.tokenizer()))
    page = page_in(tmp_path)
    shown = [data[int(row)]["input_ids"] for row in re.findall(r"batch 1, train row (\d+)", page)]
    assert len(shown) == 4
    assert tokens_of(page, "masked") == [f"w{ids[0]}" for ids in shown]
    assert tokens_of(page, "trained") == [text for ids in shown for text in (*(f"w{i}" for i in ids[1:-1]), "</s>")]
    assert report._data.lengths == Counter(len(row["input_ids"]) for row in data)
    assert [len(line.split()) for line in re.findall('<polyline points="(.*?)"', page)] == [4, 4, 4]
    assert "trainguard: pass" in page


def test_a_stopped_run_marks_its_finding_on_the_curves(tmp_path):
    net, calls = kit.model(), []

    def poison(gradient):
        calls.append(1)
        return gradient * float("nan") if len(calls) >= 3 else gradient

    net.lm_head.weight.register_hook(poison)
    finding = kit.stopped(kit.trainer(tmp_path, net))
    page = page_in(tmp_path)
    assert finding.rule in page
    assert (page.count('href="#finding-1"'), page.count('class="nonfinite"')) == (3, 1)


def test_a_run_that_crashes_in_its_first_pass_still_shows_its_rows(tmp_path):
    class Crashing(Trainer):
        def training_step(self, *args, **kwargs):
            raise KeyError("the user's own")

    with pytest.raises(KeyError):
        kit.train(kit.trainer(tmp_path, cls=Crashing))
    assert "batch 1, train row" in page_in(tmp_path)


def test_the_row_that_a_finding_names_is_shown(tmp_path):
    data = kit.rows(32)
    for row in data[12:]:
        row["input_ids"][:2] = [kit.BOS, kit.BOS]
    report = trainguard.check(kit.trainer(tmp_path, data=data, processing_class=kit.tokenizer()))
    assert f"train row {kit.only(report, 'double-bos').rows[0]} " in report_html(report)


@pytest.mark.parametrize(("owner", "name"), [(report_files, "report_html"), (samples.TokenRows, "of")])
def test_a_failure_to_draw_costs_the_run_nothing(tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    assert kit.train(kit.trainer(tmp_path)).verdict == ("pass" if owner is report_files else "incomplete")
    assert (kit.run_folder(tmp_path) / "report.html").exists() == (owner is not report_files)


def test_a_long_row_is_abridged(tmp_path):
    built = kit.trainer(tmp_path, kit.model(max_position_embeddings=1024), kit.rows(4, 1001, 1001))
    page = report_html(trainguard.check(built, ignore=["layout"]))
    assert page.count("[680 more tokens]") == 4


@pytest.mark.parametrize("values", [[0.0], [2.0, 2.0], [-1.0, 1e38], [1e-40, 2e-40], [float("inf")] * 2])
def test_any_curve_stays_inside_its_frame(values):
    chart = charts.curve("", "", list(enumerate(values, 1)), [])
    assert len(chart.dots) + len(chart.nonfinite) == len(values)
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in chart.dots)


def marked_up():
    finding = Finding(MARKUP, "error", MARKUP, MARKUP, location=MARKUP, split=MARKUP, evidence={MARKUP: [MARKUP]})
    report = Report([finding], [Skipped(MARKUP, MARKUP + "\u202e\x1b")], _summary={MARKUP: MARKUP})
    span = Span("trained", 0, (Token(MARKUP, (1,), MARKUP),))
    report._data.rows.append(TokenRow(MARKUP, {"trained": 1}, (span,), MARKUP))
    return report_html(report)


def test_the_page_fetches_and_runs_nothing():
    page = marked_up()
    assert not re.search(r"<(script|img|link|iframe)|url\(|@import|https?:|[\u202e\x1b]", page)
    assert "{{ 7 * 7 }}" in page


def test_training_text_stays_text_in_a_browser(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    # Without the page's policy, escaping alone has to hold. The script reports what the browser made of the page.
    probe = (
        "<script>onload = () => document.body.textContent = [document.title, document.images.length,"
        " document.querySelector('.message').innerText,"
        " document.querySelector('.tokens i').innerText].join('|')</script>"
    )
    page = tmp_path / "report.html"
    page.write_text(re.sub("<meta http-equiv.*?>", probe, marked_up()), encoding="utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path / 'profile'}", "dump-dom"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *(f"--{flag}" for flag in flags), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = html.unescape(dom.partition("<body>")[2].partition("</body>")[0]).strip()
    assert seen.split("|") == ["trainguard: fail", "0", MARKUP, f"{MARKUP} -> {MARKUP}"]
