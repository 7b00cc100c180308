"""What a run records, what that leaves alone, and how `verify` finds it."""

import gc
import logging
import shlex
import shutil
from unittest import mock

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from huggingface_hub.utils import filter_repo_objects
from torch.utils.data import DataLoader

import trainguard
from tests import kit
from tests.verification import runs
from tests.verification.runs import MODEL, clean, last_line, named, step_in, undecided
from trainguard.checks.saved.monitors import records as monitor
from trainguard.records import record
from trainguard.records.passes import OutputRecorder


def kept(folder):
    return sorted(path.stem for path in kit.run_folder(folder).glob("*record*"))


def test_records_come_and_go_with_their_checkpoints(tmp_path):
    built = runs.trained(tmp_path, args={**runs.SAVING, "max_steps": 6, "save_total_limit": 2})
    assert kept(tmp_path) == ["record-checkpoint-4", "record-checkpoint-6", "record-final"]
    assert not list(tmp_path.glob("checkpoint-*/**/*record*"))
    assert "step 4" in clean(tmp_path / "checkpoint-4")._summary["record"]
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "checkpoint-4")
    assert "has the weights of step 6, not those of the step in its name: 21 of 21" in named(tmp_path / "checkpoint-4")
    kit.model().save_pretrained(tmp_path / "checkpoint-4")
    (tmp_path / "checkpoint-4/trainer_state.json").write_text('{"global_step": 4}')
    assert "another run" in undecided(tmp_path / "checkpoint-4")
    (tmp_path / "model.safetensors").unlink()
    assert "checkpoint-6" in clean(tmp_path)._summary["folder"]
    built.save_model(str(tmp_path / "final"))
    assert str(tmp_path / "final") in clean(tmp_path)._summary["folder"]
    kit.stopped(kit.trainer(tmp_path, data=kit.bad_rows()))
    assert kept(tmp_path) == []


def test_the_final_record_is_of_the_best_model(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    args = {**runs.SAVING, **best, "eval_strategy": "steps", "eval_steps": 2}
    built = runs.trained(tmp_path, args=args, eval_dataset=kit.rows())
    assert built.state.best_model_checkpoint.endswith("checkpoint-2")
    report = clean(tmp_path)
    assert not report.findings and "step 2, the best checkpoint of 4 steps;" in last_line(report)


def test_folders_elsewhere(tmp_path):
    net = kit.model()
    callbacks = [kit.AfterFirstStep(lambda: net.save_pretrained(tmp_path / "run" / "early"))]
    built = runs.trained(run := tmp_path / "run", net, args=runs.SAVING, callbacks=callbacks)
    assert "saved before the run's end" in undecided(run / "early")
    best = shutil.copytree(run / "checkpoint-2", run / "best", copy_function=shutil.copy)
    assert "step 2" in clean(best)._summary["record"]
    built.save_model(str(far := tmp_path / "far" / "away"))
    assert str(kit.run_folder(run)) in clean(far)._summary["record"]
    (far / "training_args.bin").unlink()
    clean(far)
    clean(far, run=run)
    kit.model("gpt2", tie_word_embeddings=True, n_embd=8).base_model.save_pretrained(run / "other")
    assert "another model" in undecided(run / "other")
    kit.model().save_pretrained(tmp_path / "unrelated")
    clean(tmp_path / "unrelated", [MODEL], outputs=False)


def test_hub_uploads_leave_the_records_out(tmp_path):
    built = runs.trained(tmp_path)
    built.hub_model_id, uploaded = "someone/model", []

    def upload(*args, ignore_patterns, **kwargs):
        files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
        uploaded.extend(filter_repo_objects(files, ignore_patterns=ignore_patterns))

    with (
        mock.patch("transformers.trainer.upload_folder", upload, create=True),
        mock.patch("huggingface_hub.HfApi.upload_folder", upload),
        mock.patch.object(built, "create_model_card"),
    ):
        built.push_to_hub()
    assert kept(tmp_path) and "model.safetensors" in uploaded
    assert not [name for name in uploaded if "record" in name]


def test_the_last_line_gives_the_command(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "trainguard"):
        runs.trained(folder := tmp_path / "it's here")
    last = [entry for entry in caplog.records if entry.name == "trainguard"][-1].getMessage()
    assert shlex.split(last.rpartition("run: ")[2]) == ["trainguard", "verify", str(folder)]


def test_the_tokenizer_keeps_its_state(tmp_path):
    (tokenizer := kit.tokenizer())("w5 w6 w7", truncation=True, max_length=2)
    runs.trained(tmp_path, tokenizer=tokenizer)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2
    clean(tmp_path)


def test_a_record_that_cannot_be_written_costs_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "write", mock.Mock(side_effect=OSError(28, "No space left on device")))
    report = kit.assert_unchanged(lambda: kit.trainer(tmp_path), "incomplete", ignore=runs.OTHER_RULES)
    assert "No space left" in next(entry.reason for entry in report.skipped if entry.rule == "record")


def test_a_run_that_is_stopped_right_after_a_checkpoint(monkeypatch):
    monkeypatch.setattr(OutputRecorder, "record", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        runs.trained("out", args=runs.SAVING)
    assert step_in(clean("out", outputs=False)) == 2


def test_no_record_is_kept_if_its_rules_are_off(tmp_path):
    kit.train(kit.trainer(tmp_path), ignore=["saved", *runs.OTHER_RULES])
    assert kept(tmp_path) == []


def test_a_custom_loop(tmp_path):
    accelerator, net = Accelerator(cpu=True, project_dir=tmp_path), kit.model().train()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(kit.rows(), 8, collate_fn=kit.collate))
    guard = trainguard.LoopGuard(accelerator, net, optimizer, kit.tokenizer(), ignore=runs.OTHER_RULES)
    for epoch in range(2):
        for batch in guard.watch(loader):
            accelerator.backward(net(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        written = record.read(kit.run_folder(tmp_path) / record.FINAL).time
        with torch.no_grad():
            list(guard.watch(loader))
        assert record.read(kit.run_folder(tmp_path) / record.FINAL).time == written
        net.save_pretrained(tmp_path / f"epoch-{epoch}")
        kit.tokenizer().save_pretrained(tmp_path / f"epoch-{epoch}")
    assert not clean(tmp_path / "epoch-1").findings
    assert "this is step 2, not step 4" in kit.only(clean(tmp_path / "epoch-0"), MODEL).message


def test_short_epochs_are_recorded_without_a_dry_run_each(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_STEP_RECORDS", 5)
    monkeypatch.setattr(monitor, "_INTERVAL_PER_COST", 10**6)
    passes = mock.create_autospec(OutputRecorder.record, side_effect=OutputRecorder.record)
    monkeypatch.setattr(OutputRecorder, "record", passes)
    accelerator, net = Accelerator(cpu=True, project_dir="out"), kit.model().train()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(kit.rows(4), 4, collate_fn=kit.collate))
    guard = trainguard.LoopGuard(accelerator, net, optimizer, ignore=runs.OTHER_RULES)
    for epoch in range(1, 13):
        for batch in guard.watch(loader):
            accelerator.backward(net(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if epoch in (9, 12):
            net.save_pretrained(f"out/epoch-{epoch}")
    assert (passes.call_count, len(kept("out"))) == (3, 6)
    assert step_in(clean("out/epoch-9", [MODEL], outputs=False)) == 9
    del guard
    gc.collect()
    assert step_in(clean("out/epoch-12", [MODEL])) == 12
    kit.model().save_pretrained("out/epoch-12")
    assert "Not the trained weights" in named("out/epoch-12")


@pytest.mark.slow
def test_a_compiled_model_and_flattened_rows(tmp_path):
    args = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1}
    runs.trained(tmp_path, kit.model(num_hidden_layers=1), collator=hf.DataCollatorWithFlattening(), args=args)
    clean(tmp_path)
