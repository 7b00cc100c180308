"""Which run and which step a folder's weights are from, and how `verify` finds the run."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.verification import runs
from tests.verification.runs import MODEL, SAVING, clean, last_line, named, rewrite, step_in, undecided

DOWN = "model.layers.0.mlp.down_proj.weight"


def retrained(folder, *, save=False, args=None, **kwargs):
    return runs.trained(folder, data=kit.rows(seed=1), save=save, args=args, **kwargs)


def test_a_final_save_that_never_happened():
    runs.trained("out")
    first = kit.run_folder("out")
    built = retrained("out")
    assert f"Stale weights: they are from step 4 of an earlier run ({first})" in named("out")
    clean("out", run=first)
    shutil.rmtree(first)
    assert "Stale weights: they are older than the run" in named("out")
    built.save_model()
    assert not clean("out").findings


def test_a_later_run_that_did_not_end():
    runs.trained("out")
    kit.stopped(kit.trainer("out", data=kit.bad_rows()))
    assert "and has not ended" in named("out")


def test_an_earlier_runs_folders_in_the_output_folder():
    runs.trained("out", args=SAVING, save=False).save_model("out/first")
    built = retrained("out", args={**SAVING, "max_steps": 2})
    assert "an earlier run" in named("out/first")
    report = trainguard.verify("out/checkpoint-4")
    assert (kit.only(report, MODEL).severity, "an earlier run" in repr(report)) == ("warning", True)
    assert not clean("out/checkpoint-2").findings
    built.save_model("out/second")  # As folds are saved.
    assert "an earlier run" in kit.only(clean("out/first"), MODEL).message
    assert not clean("out/second").findings


def test_an_earlier_runs_model_outside_the_output_folder():
    runs.trained("out", save=False).model.save_pretrained("final")
    kit.tokenizer().save_pretrained("final")
    built = retrained("out")
    assert "an earlier run" in named("final", verdict="pass")
    built.save_model()
    assert "an earlier run" in kit.only(clean("final"), MODEL).message


def test_a_resumed_run_that_did_not_save_again():
    runs.trained("out", args={**SAVING, "max_steps": 2})
    built = kit.trainer("out", processing_class=kit.tokenizer(), args={**SAVING, "save_total_limit": 1})
    trainguard.attach(built, ignore=runs.OTHER_RULES)
    built.train(resume_from_checkpoint=True)
    assert "from step 2 of the run before it was resumed" in named("out")
    built.save_model()
    assert "weights from step 4;" in last_line(clean("out"))


def test_an_output_folder_whose_last_checkpoint_is_not_the_end():
    runs.trained("out", args=SAVING, save=False)
    assert not clean("out").findings
    shutil.rmtree("out/checkpoint-4")
    finding = kit.only(trainguard.verify("out"), MODEL)
    assert (finding.severity, finding.evidence) == ("warning", {"step": 2, "final_step": 4})
    assert not clean("out/checkpoint-2").findings


def test_steps_that_are_within_rounding_of_each_other():
    runs.trained("out", args={**SAVING, "learning_rate": 2e-6, "lr_scheduler_type": "constant"})
    for step in (2, 4):
        net = hf.AutoModelForCausalLM.from_pretrained(f"out/checkpoint-{step}")
        net.to(torch.bfloat16).save_pretrained(f"cast-{step}")
        assert step_in(clean(f"cast-{step}")) == step


@pytest.fixture
def shipped():
    """A copy in another tree, with nothing in it that leads back to its run."""
    runs.trained("project/out")
    Path("project/out/training_args.bin").unlink()
    Path("ship").mkdir()
    return Path("project/out").rename("ship/model")


def test_a_moved_model_is_known_by_its_weights(shipped):
    os.utime(shipped / "model.safetensors", (0, 0))
    assert str(kit.run_folder("project/out")) in clean(shipped)._summary["record"]
    (shipped / "config.json").unlink()
    assert "config.json is missing" in named(shipped)


def test_a_moved_model_with_a_damaged_tensor(shipped):
    rewrite(shipped / "model.safetensors", lambda tensors: tensors | {DOWN: tensors[DOWN] * 2})
    assert "trained tensors are those of a guarded run" in undecided(shipped)
    for run in ("project/out", kit.run_folder("project/out")):
        assert "1 of 21 trained tensors differ" in named(shipped, run=run)


def test_where_runs_are_looked_for(shipped, tmp_path, monkeypatch):
    shipped, home = shipped.resolve(), Path(".trainguard").resolve()
    (elsewhere := tmp_path.parent / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    clean(shipped)  # Above the model.
    far = shipped.rename(elsewhere / "model")
    report = clean(far, outputs=False)
    assert last_line(report).endswith("nothing was compared with a run")
    monkeypatch.chdir(tmp_path / "project")
    clean(far)  # Above the working directory.
    monkeypatch.chdir(elsewhere)
    shutil.move(home, Path(os.environ["XDG_STATE_HOME"], "trainguard"))
    clean(far)
    assert list(elsewhere.iterdir()) == [far]


def test_a_project_that_was_moved_as_a_whole(tmp_path, monkeypatch):
    (tmp_path / "before").mkdir()
    monkeypatch.chdir("before")
    runs.trained("out")
    retrained("out")
    monkeypatch.chdir(tmp_path)
    Path("before").rename("after")
    assert "an earlier run" in named("after/out")


def test_runs_with_a_report_dir(monkeypatch):
    runs.trained("out", report_dir="reports")
    clean("out", outputs=False)
    clean("out", run="reports")
    retrained("out", report_dir="reports")
    assert "an earlier run" in named("out", run="reports")
    monkeypatch.setenv("TRAINGUARD_REPORT_DIR", "reports")
    assert "an earlier run" in named("out")


def test_a_run_that_kept_no_record():
    kit.train(built := kit.trainer("out"), ignore=["saved", *runs.OTHER_RULES])
    built.save_model()
    assert "has no record of its end" in undecided("out")


def test_another_runs_damaged_record_is_passed_over(shipped):
    retrained("other")
    (kit.run_folder("other") / "record-final.safetensors").write_text("cut off")
    clean(shipped)


def test_a_record_of_the_first_release(tmp_path):
    """`released/` holds what trainguard 0.1.0 wrote for `runs.lora` on `base`, saved at step 2 and after step 4."""
    peft = pytest.importorskip("peft")
    shutil.copytree(Path(__file__).parent / "released", tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    kit.tokenizer().save_pretrained("base")
    report = clean("out")
    assert last_line(report).endswith("the tokenizer of base and the outputs on 2 rows; weights from step 4")
    for step, adapter in ((2, "early"), (4, "out")):
        net = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), adapter)
        net.merge_and_unload().save_pretrained(f"merged-{step}")
        kit.tokenizer().save_pretrained(f"merged-{step}")
        assert step_in(clean(f"merged-{step}")) == step
    config = json.loads(Path("out/adapter_config.json").read_text())
    Path("out/adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 99}))
    assert "lora_alpha was 8" in named("out")
