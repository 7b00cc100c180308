"""`pass` means checked: each rule is accounted for, and the verdict reads as what it is."""

import html
import re
from datetime import date

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader
from tqdm import tqdm

import trainguard
from tests import kit
from tests.distributed.launch import ROOT
from trainguard import Finding, Report, cli
from trainguard.core.catalogue import catalogue
from trainguard.core.findings import Coverage
from trainguard.engine.accounting import NO_INPUT
from trainguard.render.html_report import report_html
from trainguard.render.text import summary_line

IS_4 = transformers.__version__.startswith("4.")
OF_LOADING = ("random-weights-frozen", "weights-not-loaded")


def accounts(report):
    """Asserts that each rule stands in one place."""
    places = [report.checked, *({entry.rule for entry in part} for part in (report.not_applicable, report.skipped))]
    assert sorted(rule for place in places for rule in place if rule in catalogue()) == sorted(catalogue())
    return [set(place) for place in places]


def job(folder, **kwargs):
    return kit.trainer(folder, processing_class=kit.tokenizer(), args={"max_steps": 17}, **kwargs)


def test_a_run_accounts_for_every_rule(tmp_path):
    report = kit.train(job(tmp_path), ignore=["double-bos"])
    checked, inapplicable, skipped = accounts(report)
    assert {"token-id-out-of-range", "noncontiguous-view", "label-shift", "padding-leak", "nonfinite-update"} < checked
    assert {"double-bos", "token-type-out-of-range", "packed-sample-leak", "replicas-diverged"} < inapplicable
    assert skipped <= ({"first-loss-at-chance", *OF_LOADING} if IS_4 else set())
    saved = kit.saved_report(tmp_path)
    assert saved["checked"] == report.checked
    assert {"rule": "double-bos", "reason": "it is ignored"} in saved["not_applicable"]


def test_a_check_accounts_for_every_rule(tmp_path):
    report = trainguard.check(job(tmp_path, eval_dataset=kit.rows(seed=1)))
    checked, inapplicable, skipped = accounts(report)
    assert {"token-id-out-of-range", "forward-failed", "eval-overlaps-train", "future-token-leak"} < checked
    assert {"unknown-config-key", "eval-would-fail"} < inapplicable
    assert "nonfinite-update" in skipped
    named = [line.split(": ")[1] for line in repr(report).splitlines() if line.startswith("not checked")]
    assert named == ([", ".join(OF_LOADING)] if IS_4 else [])


def test_rules_about_tokens_are_not_checked_where_there_are_none(tmp_path):
    class Regression(torch.nn.Linear):
        def forward(self, features, labels):
            return {"loss": (super().forward(features) - labels).square().mean()}

    rows = [{"features": torch.randn(3), "labels": torch.randn(1)} for _ in range(16)]
    report = kit.train(kit.trainer(tmp_path, Regression(3, 1), rows, None))
    checked, _, _ = accounts(report)
    assert report.verdict == "pass"
    assert not checked & {"token-id-out-of-range", "double-bos", "padding-in-loss", "label-shift", "cross-row-leak"}


def test_a_run_that_is_stopped_early_does_not_claim_what_comes_later(tmp_path):
    built = job(tmp_path, data=[{"input_ids": [5, 6, 999, 2]}] * 4)
    guard = trainguard.attach(built)
    with pytest.raises(trainguard.TrainGuardError):
        built.train()
    assert {"nonfinite-update", "loss-spike"} < {
        entry.rule for entry in guard.report.skipped if entry.reason == NO_INPUT
    }


def test_a_training_accounts_for_what_an_evaluation_before_it_could_not(tmp_path):
    built = job(tmp_path, eval_dataset=kit.rows(4))
    guard = trainguard.attach(built)
    built.evaluate()
    assert "nonfinite-update" in accounts(guard.report)[2]
    built.train()
    assert "nonfinite-update" in accounts(guard.report)[0]


@pytest.mark.parametrize(
    "wrap", [iter, enumerate, lambda batches: tqdm(batches, disable=True)], ids=["bare", "enumerate", "tqdm"]
)
@pytest.mark.parametrize(("ending", "verdict"), [("break", "pass"), ("return", "pass"), ("interrupt", "incomplete")])
def test_a_loop_of_ones_own_that_is_interrupted_does_not_pass(wrap, ending, verdict):
    accelerator, net = Accelerator(cpu=True), kit.PlainLM()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(kit.rows(), 4, collate_fn=kit.collate))
    guard = trainguard.LoopGuard(accelerator, net, optimizer)

    def loop():
        for item in wrap(guard.watch(loader)):
            accelerator.backward(net(**(item[1] if wrap is enumerate else item))["loss"])
            optimizer.step()
            if ending == "break":
                break
            if ending == "return":
                return
            raise KeyboardInterrupt

    try:
        loop()
    except KeyboardInterrupt:
        assert ending == "interrupt"
    with torch.no_grad():
        for batch in guard.watch(loader):
            net(**batch)
    assert guard.report.verdict == verdict


def test_a_healthy_check_takes_six_lines_and_two_for_its_plan(capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli.run(["check", "configs/tiny-causal.yaml"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        "dialect",
        "steps",
        "train",
        "eval",
        "plan",
        "memory",
        "during training",
        "pass",
    ]
    assert "reshape" not in lines[-1]
    assert cli.run(["check", "--max-rows", "8", "configs/tiny-causal.yaml"]) == 0
    assert re.search(r"(?m)^not checked: .*only the first 8 of 47 train rows", capfd.readouterr().out)


@pytest.mark.parametrize(
    ("command", "text"), [(["check", "--gpu-memory", "24"], "pass: no findings"), (["show"], "row")]
)
def test_a_shipped_config_fits_a_gpu_and_can_be_shown(capfd, monkeypatch, command, text):
    monkeypatch.chdir(ROOT)
    assert cli.run([*command, "configs/tiny-causal.yaml"]) == 0
    assert text in capfd.readouterr().out


def passed(*severities):
    findings = [Finding(f"team/{number}", level, "<b>bad</b>") for number, level in enumerate(severities)]
    return Report(findings, coverage=Coverage(2, 30, 8), _unfinished=None)


@pytest.mark.parametrize(
    ("severities", "line"),
    [
        ((), "pass: no findings; checked 2 batches, 8 rows, 30 tokens"),
        (("note",), "pass: 1 note; checked"),
        (("warning", "warning"), "passed with 2 warnings: checked"),
        (("warning", "note"), "passed with 1 warning and 1 note: checked"),
        (("warning", "error"), "fail: 1 error, 1 warning; checked"),
    ],
)
def test_the_headline(severities, line):
    assert summary_line(passed(*severities)).startswith(line)


def test_a_pass_with_warnings_is_not_green():
    assert '<b class="warning">passed with 1 warning</b>' in report_html(passed("warning"))
    assert '<b class="pass">pass</b>' in report_html(passed())


def test_a_report_shows_itself():
    report = passed("warning")
    cell = report._repr_html_()
    assert "passed with 1 warning" in cell and "warning[team/0]: &lt;b&gt;bad" in cell
    assert "<style" not in cell and "<html" not in cell
    assert repr(report).startswith("warning[team/0]: <b>bad</b>")


def test_the_page_opens_with_the_job_and_plots_the_learning_rate(tmp_path):
    kit.model().save_pretrained(tmp_path / "base")
    net, before = type(kit.model()).from_pretrained(tmp_path / "base"), date.today()
    report = kit.train(kit.trainer(tmp_path, net, args={"max_steps": 20, "warmup_steps": 4}))
    page = html.unescape((kit.run_folder(tmp_path) / "report.html").read_text())
    head = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page.partition("<h2>")[0]))
    assert head["model"] == f"{tmp_path / 'base'} (LlamaForCausalLM, {net.num_parameters():,} parameters)"
    assert head["data"] == "list (16 rows)"
    assert before <= date.fromisoformat(head["date"][:10]) <= date.today()
    assert 'aria-label="Learning rate"' in page
    planned = [1e-3 * (done / 4 if done < 4 else (20 - done) / 16) for done in range(20)]
    assert [rate for _, rate in report._data.rates.points] == pytest.approx(planned)


def test_a_short_run_says_that_it_is_too_short_to_beat_the_baseline(tmp_path):
    data = [{"input_ids": [5 + (row + at) % 4 for at in range(12)]} for row in range(32)]
    report = kit.train(kit.trainer(tmp_path, data=data, args={"max_steps": 8}))
    assert report.verdict == "pass"
    assert summary_line(report).endswith("the baseline, but fewer than 16 steps are too few to call that a failure")


def test_a_job_on_the_cpu_is_not_asked_for_the_size_of_a_gpu(capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli.run(["check", "--verbose", "configs/tiny-causal.yaml"]) == 0
    out = capfd.readouterr().out
    assert "on one CPU process" in out and "--gpu-memory" not in out
