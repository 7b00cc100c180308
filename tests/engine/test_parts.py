"""A resume or a later evaluation adds to the run's report, and an incomplete one says why."""

import html
import itertools
import json
import re

import pytest
import torch
from transformers import TrainerCallback

import trainguard
from tests import kit
from trainguard import Finding, Report, TrainGuardError
from trainguard.core.findings import set_ended, skip
from trainguard.engine.run_folder import runs_of
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.render.text import summary_line


class StopsAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def warns_at(step, severity="warning"):
    @trainguard.rule(f"test/at-{step}", severity=severity)
    def check(context):
        if context.step == step:
            yield Finding(message=f"seen at {step}")

    return check


def guarded(folder, *, data=None, callbacks=None, **settings):
    built = kit.trainer(folder, data=data, args={"save_strategy": "steps", "save_steps": 2}, callbacks=callbacks)
    built._get_train_sampler = torch.utils.data.SequentialSampler
    trainguard.attach(built, ignore=["layout", "run", "saved"], **settings)
    return built


def found(report):
    return {each["rule"]: each["severity"] for each in report["findings"] if each["rule"] != "weights-not-loaded"}


def page(folder):
    return html.unescape((kit.run_folder(folder) / "report.html").read_text())


def test_a_resume_keeps_the_findings_coverage_and_curve(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        guarded(tmp_path, rules=[warns_at(1)], callbacks=[StopsAt(3)]).train()
    assert kit.saved_report(tmp_path)["incomplete_reasons"] == ["the run was interrupted by KeyboardInterrupt"]
    assert "incomplete: " in caplog.messages[-1] and "reason: the run was interrupted" in caplog.messages[-1]
    guarded(tmp_path, rules=[warns_at(4)]).train(resume_from_checkpoint=True)
    report = kit.saved_report(tmp_path)
    assert len(runs_of(tmp_path)) == 1 and "passed with 2 warnings" in caplog.messages[-1]
    assert (report["verdict"], found(report)) == ("pass", {"test/at-1": "warning", "test/at-4": "warning"})
    assert [(part["resumed_at"], part["verdict"], part["batches"]) for part in report["parts"]] == [
        (0, "incomplete", 3),
        (2, "pass", 2),
    ]
    assert report["coverage"]["batches"] == 5
    losses = re.search(r'aria-label="Loss".*?<polyline points="(.*?)"', page(tmp_path), re.DOTALL)[1]
    assert len(losses.split()) == 4 and "seen at 1" in page(tmp_path)
    assert not {entry["rule"] for entry in report["not_applicable"]} & set(report["checked"])


def test_an_error_that_was_fixed_before_the_resume_stays_as_a_note(tmp_path):
    rule = "token-id-out-of-range"
    for resume in (False, True):
        with pytest.raises(TrainGuardError):
            guarded(tmp_path, data=kit.bad_rows()).train(resume_from_checkpoint=resume)
        assert (kit.saved_report(tmp_path)["verdict"], found(kit.saved_report(tmp_path))) == ("fail", {rule: "error"})
    guarded(tmp_path).train(resume_from_checkpoint=True)
    report = kit.saved_report(tmp_path)
    assert (report["verdict"], found(report)) == ("pass", {rule: "note"})
    assert [part["verdict"] for part in report["parts"]] == ["fail", "fail", "pass"]


def test_an_error_that_is_in_the_resumed_weights_stays_an_error(tmp_path):
    guarded(tmp_path, rules=[warns_at(1, "error"), warns_at(3, "error")], on_error="warn").train()
    guarded(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    report = kit.saved_report(tmp_path)
    assert (report["verdict"], found(report)) == ("fail", {"test/at-1": "error", "test/at-3": "note"})


@pytest.mark.parametrize("verdict", ["fail", "incomplete"])
def test_a_later_evaluation_clears_nothing(tmp_path, verdict):
    with pytest.raises((TrainGuardError, KeyboardInterrupt)):
        guarded(tmp_path, data=kit.bad_rows() if verdict == "fail" else None, callbacks=[StopsAt(3)]).train()
    before, earlier_page = kit.saved_report(tmp_path), (kit.run_folder(tmp_path) / "report.html").read_text()
    guarded(tmp_path).evaluate(kit.rows(8, seed=1))
    after = kit.saved_report(tmp_path)
    assert (after["verdict"], found(after)) == (verdict, found(before))
    assert after["coverage"]["batches"] == before["coverage"]["batches"] + 2
    assert [path.read_text() for path in kit.run_folder(tmp_path).glob("parts/*.html")] == [earlier_page]


def test_a_new_training_leaves_the_earlier_report_as_it_was_even_if_it_evaluates_first(tmp_path):
    guarded(tmp_path, rules=[warns_at(1)]).train()
    first = kit.run_folder(tmp_path)
    before = json.loads((first / "report.json").read_text()), (first / "report.html").read_text()
    (second := guarded(tmp_path)).evaluate(kit.rows(8, seed=1))
    second.train()
    assert (json.loads((first / "report.json").read_text()), (first / "report.html").read_text()) == before
    report = kit.saved_report(tmp_path)
    assert (report["verdict"], found(report), report["coverage"]["batches"]) == ("pass", {}, 6)


def test_a_resume_continues_the_run_that_wrote_the_checkpoint(tmp_path):
    guarded(tmp_path).train()
    writer = kit.run_folder(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        guarded(tmp_path, callbacks=[StopsAt(1)]).train()
    guarded(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert len(json.loads((writer / "report.json").read_text())["parts"]) == 2
    assert "parts" not in kit.saved_report(tmp_path)


def test_an_evaluation_beside_the_training_is_kept(tmp_path):
    beside = guarded(tmp_path)
    guarded(tmp_path, callbacks=[kit.AfterFirstStep(lambda: beside.evaluate(kit.rows(8, seed=1)))]).train()
    report = kit.saved_report(tmp_path)
    assert (report["verdict"], [part["kind"] for part in report["parts"]]) == ("pass", ["training", "evaluation"])


def test_a_damaged_part_costs_no_run(tmp_path):
    guarded(tmp_path).train()
    (kit.run_folder(tmp_path) / "parts/1.json").write_text('{"findings": [')
    guarded(tmp_path).evaluate(kit.rows(8, seed=1))
    assert [part["verdict"] for part in kit.saved_report(tmp_path)["parts"]] == ["pass", "pass"]


@pytest.mark.parametrize(("ended", "gap", "error"), list(itertools.product([None, False, True], *[[False, True]] * 2)))
def test_a_report_has_a_reason_exactly_if_it_is_incomplete(ended, gap, error):
    report = Report([Finding("a", "error")] if error else [])
    if ended is not None:
        set_ended(report, ended, "it <stopped>")
    skip(report, "batch", "a hook\nis gone", incomplete=gap)
    is_incomplete = not error and (gap or not ended)
    assert (report.verdict == "incomplete") == is_incomplete == bool(report.incomplete_reasons)
    assert json.loads(report_json(report)).get("incomplete_reasons", []) == report.incomplete_reasons
    for reason in report.incomplete_reasons[:1]:
        texts = summary_line(report), repr(report).splitlines()[-1], html.unescape(report_html(report))
        assert all(f"reason: {' '.join(reason.split())}" in text for text in texts)


def test_a_trainer_that_generates_by_itself_is_told_why_it_is_incomplete(tmp_path, caplog):
    online = pytest.importorskip("trl.experimental.online_dpo")
    built = online.OnlineDPOTrainer(
        model=kit.model(),
        ref_model=kit.model(),
        reward_funcs=[lambda completions, **_: [float(len(text)) for text in completions]],
        args=kit.arguments(tmp_path, online.OnlineDPOConfig, max_new_tokens=4, max_steps=1),
        train_dataset=pytest.importorskip("datasets").Dataset.from_dict({"prompt": kit.texts()}),
        processing_class=kit.tokenizer(),
    )
    assert kit.train(built).verdict == "incomplete"
    (reason,) = kit.saved_report(tmp_path)["incomplete_reasons"]
    assert "none held tensors" in reason and reason in caplog.messages[-1] and reason in page(tmp_path)
