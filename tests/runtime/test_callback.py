import gc
import pickle
import subprocess
import sys

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from trainguard import TrainGuardCallback, TrainGuardError
from trainguard.core.catalogue import catalogue
from trainguard.core.facts.batch import Batch


def saved(folder):
    return kit.saved_report(folder)


@pytest.mark.parametrize("how", ["argument", "class", "added", "attached"])
def test_every_entry_point_stops_before_the_embedding_and_leaves_a_report(tmp_path, how):
    callbacks = {"argument": [TrainGuardCallback()], "class": [TrainGuardCallback]}.get(how)
    built = kit.trainer(tmp_path, data=kit.bad_rows(), callbacks=callbacks)
    {"added": kit.guard, "attached": trainguard.attach}.get(how, id)(built)
    with pytest.raises(TrainGuardError, match="train row 11") as caught:
        built.train()
    assert pickle.loads(pickle.dumps(caught.value)).findings == caught.value.findings
    assert caught.value.findings[0].step == built.state.global_step + 1
    report = saved(tmp_path)
    assert list(report) == [
        "schema",
        "verdict",
        "findings",
        "checked",
        "not_applicable",
        "skipped",
        "coverage",
        "versions",
    ]
    assert (report["verdict"], report["findings"][0]["rows"]) == ("fail", [11])


def test_a_healthy_run_is_incomplete_until_it_ends(tmp_path, caplog):
    verdicts = []

    class Peek(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            verdicts.append(saved(tmp_path)["verdict"])

    report = kit.train(kit.trainer(tmp_path, callbacks=[Peek()]))
    assert (set(verdicts), saved(tmp_path)["verdict"]) == ({"incomplete"}, "pass")
    assert (report.coverage.batches, report.coverage.rows) == (4, 16)
    assert len([record for record in caplog.records if record.name == "trainguard"]) == 2


@pytest.mark.parametrize(("method", "split"), [("evaluate", "eval"), ("predict", "test")])
def test_evaluation_and_prediction_are_guarded(tmp_path, method, split):
    built = kit.trainer(tmp_path, callbacks=[TrainGuardCallback()])
    getattr(built, method)(kit.rows())
    with pytest.raises(TrainGuardError) as caught:
        getattr(built, method)(kit.bad_rows())
    finding = caught.value.findings[0]
    assert (finding.split, finding.rows, finding.step) == (split, (11,), None)


def test_warn_logs_and_lets_the_runs_own_exception_through(tmp_path, caplog):
    with pytest.raises(IndexError):
        kit.train(kit.trainer(tmp_path, data=kit.bad_rows()), on_error="warn")
    assert caplog.text.count("error[token-id-out-of-range]") == 1
    assert saved(tmp_path)["verdict"] == "fail"


def aliasing(rows):
    batch = kit.padded(rows)
    return {**batch, "labels": batch["input_ids"].masked_fill_(batch["input_ids"] == kit.PAD, -100)}


def test_on_finding_is_called_once_and_severity_can_be_raised(tmp_path):
    heard = []

    class Listens(TrainGuardCallback):
        def on_finding(self, finding):
            heard.append(finding.rule)

    kit.trainer(tmp_path, collator=aliasing, callbacks=[Listens()]).train()
    assert heard == ["labels-alias-inputs"]
    assert kit.stopped(kit.trainer(tmp_path, collator=aliasing), severity={"labels-alias-inputs": "error"}).step == 1


def test_settings_come_from_arguments_then_pyproject_and_can_be_switched_off(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.trainguard]\nignore = ["batch"]\n')
    monkeypatch.chdir(tmp_path)
    assert kit.loud(kit.train(kit.trainer(tmp_path, collator=aliasing))) == []
    assert kit.loud(kit.train(kit.trainer(tmp_path, collator=aliasing), ignore=[])) == ["labels-alias-inputs"]
    monkeypatch.setenv("TRAINGUARD", "off")
    with pytest.raises(IndexError):
        kit.train(kit.trainer(tmp_path, collator=aliasing))
    monkeypatch.setenv("TRAINGUARD", "of")
    with pytest.raises(ValueError, match="'on' or 'off'"):
        TrainGuardCallback()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ignore": ["token-id-out-of-rang"]}, "did you mean 'token-id-out-of-range'"),
        ({"severity": {"noncontiguous-view": "fatal"}}, "error, warning, note"),
        ({"on_error": "ignore"}, "'raise' or 'warn'"),
    ],
)
def test_wrong_settings(settings, words):
    with pytest.raises(ValueError, match=words):
        TrainGuardCallback(**settings)


def test_neither_a_crashing_rule_nor_an_unwritable_report_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.delenv("TRAINGUARD_RERAISE")
    monkeypatch.setitem(catalogue()["batch-shape-mismatch"].checks, Batch, lambda *args: 1 / 0)
    (tmp_path / "report").write_text("a file in the folder's place")
    built = kit.trainer(tmp_path)
    report = kit.train(built, report_dir=tmp_path / "report")
    assert built.state.global_step == 4
    assert {"batch-shape-mismatch", "report"} <= {entry.rule for entry in report.skipped}
    assert report.verdict == "incomplete"


def test_out_of_memory_restarts_pass_through(tmp_path):
    class Hungry(kit.PlainLM):
        def forward(self, input_ids, attention_mask, labels):
            if len(input_ids) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(input_ids, labels=labels)

    kit.assert_unchanged(lambda: kit.trainer(tmp_path, Hungry(), args={"auto_find_batch_size": True}))


def test_a_removed_callback_does_nothing(tmp_path):
    built = kit.trainer(tmp_path, data=kit.bad_rows(), callbacks=[TrainGuardCallback()])
    built.remove_callback(TrainGuardCallback)
    with pytest.raises(IndexError):
        built.train()


def test_batches_without_tensors_are_untouched_and_do_not_pass(tmp_path):
    class TakesLists(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**kit.collate(inputs)).loss

    def build():
        return kit.trainer(tmp_path, collator=lambda rows: rows, cls=TakesLists)

    for report in (kit.assert_unchanged(build, verdict="incomplete"), trainguard.check(build())):
        assert report.verdict == "incomplete"
        assert "token-id-out-of-range" in {entry.rule for entry in report.skipped} - set(report.checked)


def test_the_tensors_of_a_tuple_are_followed_to_their_embeddings(tmp_path):
    class TakesTuples(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(inputs[0], labels=inputs[1]).loss

    def build(data):
        return kit.trainer(tmp_path, None, data, lambda rows: [*kit.collate(rows).values()][::2], cls=TakesTuples)

    assert "token-id-out-of-range" in kit.assert_unchanged(lambda: build(kit.rows())).checked
    finding = kit.stopped(build(kit.bad_rows()))
    assert (finding.rule, finding.rows) == ("token-id-out-of-range", (11,))


def test_memory_does_not_grow_with_steps(tmp_path):
    counts = []

    class Counts(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (80, 240):
                gc.collect()
                counts.append(len(gc.get_objects()))

    args = {"max_steps": 240, "logging_strategy": "no"}
    kit.train(kit.trainer(tmp_path, kit.PlainLM(), kit.rows(160), aliasing, args=args, callbacks=[Counts()]))
    assert counts[1] - counts[0] < 80


@pytest.mark.parametrize(
    ("code", "module", "loaded"),
    [
        (
            "import trainguard; trainguard.Finding; from trainguard.core.catalogue import catalogue; catalogue()",
            "torch",
            False,
        ),
        ("from trainguard import TrainGuardCallback", "trl", False),
        ("import trainguard; trainguard.layout", "torch", True),
    ],
)
def test_what_importing_loads(code, module, loaded):
    result = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print({module!r} in sys.modules)"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.strip() == str(loaded)


@pytest.mark.parametrize("event", ["on_step_end", "on_log"])
def test_a_late_callback_leaves_no_patch_when_the_run_raises_between_steps(tmp_path, event):
    def fail(*args, **kwargs):
        raise KeyError("mine")

    before = torch.nn.utils.clip_grads_with_norm_
    built = kit.trainer(tmp_path, callbacks=[type("Fails", (hf.TrainerCallback,), {event: fail})()])
    callback = kit.guard(built)
    with pytest.raises(KeyError, match="mine"):
        built.train()
    assert torch.nn.utils.clip_grads_with_norm_ is before
    assert (callback.report.verdict, callback.report.coverage.batches) == ("incomplete", 1)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, ValueError])
def test_only_training_to_the_end_completes_an_interrupted_run(tmp_path, interruption):
    class Interrupts(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise interruption

    def verdicts():
        return guard.report.verdict, kit.saved_report(tmp_path)["verdict"]

    guard = TrainGuardCallback()
    built = kit.trainer(tmp_path, eval_dataset=kit.rows(4, seed=1), callbacks=[guard, Interrupts()])
    built.evaluate()
    assert verdicts() == ("pass", "pass")
    with pytest.raises(interruption):
        built.train()
    built.evaluate()
    built.predict(built.eval_dataset)
    assert verdicts() == ("incomplete", "incomplete")
    built.remove_callback(Interrupts)
    built.train()
    built.evaluate()
    assert verdicts() == ("pass", "pass")


def test_a_callback_that_is_added_guards_at_once_and_leaves_the_class_as_it_was(tmp_path):
    gc.collect()
    built = kit.trainer(tmp_path)
    handler = type(built.callback_handler)
    before = handler.add_callback
    TrainGuardCallback()  # Never added.
    built.add_callback(callback := TrainGuardCallback())  # The method is looked up before the callback is made.
    built.evaluate(kit.rows(4))
    assert (callback.report.coverage.batches, handler.add_callback) == (1, before)
