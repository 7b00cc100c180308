"""`check` follows `resume_from_checkpoint`, and agrees with the run."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import transformers

import trainguard
from tests import kit
from tests.preflight import jobs
from trainguard.compat.transformers_.real_run import RealRun, set_real_run
from trainguard.training import train_config

RULE = "checkpoint-not-resumable"
SAVES = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    kit.trainer(folder := tmp_path_factory.mktemp("finished"), args=SAVES).train()
    return folder


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def without_a_shard(folder):
    (folder / "model.safetensors").unlink()
    kit.model().save_pretrained(folder, max_shard_size="10KB")
    min(folder.glob("model-*.safetensors")).unlink()


DAMAGE = {
    "trainer_state.json is missing": lambda folder: (folder / "trainer_state.json").unlink(),
    "trainer_state.json is cut off": lambda folder: os.truncate(folder / "trainer_state.json", 40),
    "optimizer.pt is cut off": lambda folder: os.truncate(folder / "optimizer.pt", 2000),
    "rng_state.pth is cut off": lambda folder: os.truncate(folder / "rng_state.pth", 0),
    "model.safetensors is cut off": lambda folder: os.truncate(folder / "model.safetensors", 5000),
    "config.json is cut off": lambda folder: os.truncate(folder / "config.json", 40),
    "it has no weights file that Trainer can load": lambda folder: (folder / "model.safetensors").unlink(),
    "safetensors is missing": without_a_shard,
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_checkpoint_that_is_not_whole(out, fault):
    DAMAGE[fault](out / "checkpoint-4")
    built = kit.trainer(out, args={"resume_from_checkpoint": True, "max_steps": 6})
    report = trainguard.check(built)
    finding = kit.only(report, RULE)
    assert (finding.severity, fault in finding.message) == ("error", True)
    assert f"Resume from {out / 'checkpoint-2'}" in finding.fix
    assert "resume-mismatch" in [entry.rule for entry in report.skipped]
    with pytest.raises(Exception):  # noqa: B017 (each library has its own)
        built.train(resume_from_checkpoint=True)


def test_the_argument_of_train_counts_and_not_the_trainers_own(out, tmp_path):
    def check(output_dir, resume):
        built = kit.trainer(tmp_path / "scratch", args={"resume_from_checkpoint": "unused", "max_steps": 6})
        set_real_run(built, RealRun(str(output_dir), resume=resume))
        return trainguard.check(built)

    kit.quiet(check(out, True), "resume-mismatch")
    kit.quiet(check(tmp_path, out / "checkpoint-2"), "resume-mismatch")
    assert "resume-mismatch" in [entry.rule for entry in check(out, False).not_applicable]
    assert "new has none" in kit.only(check(tmp_path / "new", True), RULE).message
    assert "there is no such folder" in kit.only(check(out, ""), RULE).message
    assert kit.only(check(tmp_path, str(out)), RULE).fix.startswith(f"Resume from {out / 'checkpoint-4'}")


def test_a_train_of_the_users_may_know_what_is_meant(tmp_path):
    class Own(transformers.Trainer):
        def train(self, resume_from_checkpoint=None):
            return super().train()

    report = trainguard.check(kit.trainer(tmp_path, cls=Own, args={"resume_from_checkpoint": "latest"}))
    assert kit.only(report, RULE).severity == "warning"


def test_a_checkpoint_of_an_adapter_of_another_rank(tmp_path):
    def job(rank, **args):
        return kit.trainer(tmp_path, peft.get_peft_model(kit.model(), peft.LoraConfig(r=rank)), args=SAVES | args)

    job(2, max_steps=2).train()
    kit.quiet(trainguard.check(job(2, resume_from_checkpoint=True)), "resume-mismatch")
    finding = kit.only(trainguard.check(other := job(4, resume_from_checkpoint=True)), RULE)
    assert (finding.severity, "different size" in finding.message) == ("error", True)
    with pytest.raises(RuntimeError, match="size mismatch"):
        other.train(resume_from_checkpoint=True)


@pytest.mark.usefixtures("in_jobs_folder")
@pytest.mark.parametrize("job", [jobs.mixture("text"), jobs.files("llama", "text", block_size=8)], ids=["trl", "clm"])
def test_a_config_is_checked_as_it_runs(job, tmp_path, capsys):
    job = job | {"output_dir": str(tmp_path), "max_steps": 2, "use_cpu": True, "bf16": False, "report_to": "none"}

    def both(*options, **keys):
        report = jobs.check(job | keys, *options)
        assert train_config.main(["job.json", *options]) == (report["verdict"] == "fail")
        return report

    (finding,) = [each for each in both(resume_from_checkpoint=True)["findings"] if each["rule"] == RULE]
    assert finding["location"].startswith("job.json:")
    assert "No checkpoint to resume" in capsys.readouterr().err
    assert both(resume_from_checkpoint=False)["verdict"] == "pass"
    assert jobs.found(both("--set", "resume_from_checkpoint=true"), "error") == [RULE]
    report = both(resume_from_checkpoint=True, max_steps=3)
    assert (report["verdict"], "resume-mismatch" in report["checked"]) == ("pass", True)
    assert json.loads(Path(tmp_path, "checkpoint-3", "trainer_state.json").read_text())["global_step"] == 3
