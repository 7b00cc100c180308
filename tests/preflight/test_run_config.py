"""What `trainguard run CONFIG` says before it trains, and that it agrees with `check` and `diff`."""

import json
from pathlib import Path

import pytest
import torch

import trainguard
from tests import kit
from tests.preflight.jobs import mixture
from trainguard import cli
from trainguard.checks.config.facts import KeyProblem
from trainguard.core.project import CONFIG
from trainguard.runtime.guarded_program import Notes
from trainguard.training import train_config

pytest.importorskip("trl")
pytestmark = pytest.mark.usefixtures("in_jobs_folder")
without_a_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")


def write(**keys):
    Path("job.json").write_text(json.dumps(mixture("chats", report_to="none", max_steps=8) | keys))
    return ["--dialect", "trl-sft", "job.json"]


@without_a_gpu
def test_check_assumes_a_gpu_and_run_says_that_there_is_none(capfd):
    assert cli.run(["check", *write()]) == 0
    assert "no GPU found, so the check assumes that the job will run on one" in capfd.readouterr().out
    assert train_config.main(write()) == 2
    assert "no GPU that torch can use. To train on the CPU, add `use_cpu: true`" in capfd.readouterr().err


@without_a_gpu
@pytest.mark.parametrize("use_cpu", [False, True])
def test_another_refusal_is_not_blamed_on_the_gpu(capfd, use_cpu):
    keys = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "steps", "use_cpu": use_cpu}
    assert train_config.main(write(**keys)) == 2
    said = capfd.readouterr().err
    assert "TRL rejects these arguments" in said and "no GPU" not in said


def test_a_refusal_that_names_no_key_has_no_empty_advice(capfd):
    assert train_config.main(write(use_cpu=True, bf16=True, fp16=True)) == 2
    assert "Change what" not in capfd.readouterr().err


def test_a_note_of_check_is_a_note_of_run(monkeypatch, capfd):
    problem = KeyProblem("old", "job.json:1", "deprecated", "this script")
    monkeypatch.setattr(train_config, "check_keys", lambda *given, **_: given[2].emit(problem))
    assert train_config.main(write(use_cpu=True, bf16=False, max_steps=1, output_dir="noted")) == 0
    assert "note: job.json:1: Deprecated key 'old'" in capfd.readouterr().err
    assert [each["severity"] for each in kit.saved_report(Path("noted"))["findings"]] == ["note"]


def test_diff_gives_the_training_loss_that_the_run_gave(tmp_path):
    out = str(tmp_path / "out")
    assert train_config.main(write(use_cpu=True, bf16=False, output_dir=out)) == 0
    shown, _ = trainguard.diff(out, out).results["final training loss"]
    assert shown == pytest.approx(kit.saved_report(Path(out))["results"]["trained"])


def test_a_run_that_did_not_begin_does_not_promise_that_check_finds_why(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv(CONFIG, "job.json")
    (folder := tmp_path / "notes").mkdir()
    (notes := Notes(str(folder))).add("started")
    notes.finish()
    assert "did not begin. To look for other faults in the config, use `trainguard check`" in capfd.readouterr().err
