"""Where a run's report and records go."""

import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import trainguard
from tests import kit
from trainguard.engine import run_folder

FEW_RULES = ["layout", "update", "run"]
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return folder


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def train(output="out", **settings):
    (built := kit.trainer(output, processing_class=kit.tokenizer())).args.max_steps = 1
    return kit.train(built, ignore=FEW_RULES, **settings), built


def test_a_run_gets_a_folder_that_git_ignores_and_the_last_line_names(work, caplog):
    train()
    folder = kit.run_folder("out")
    assert folder.parent == work / ".trainguard" and folder.name.endswith("_out")
    assert {"report.json", "report.html", "run.json", "record-final.safetensors"} < set(names(folder))
    assert f"report in .trainguard/{folder.name};" in caplog.messages[-1]
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


@pytest.mark.parametrize("fails", [False, True])
def test_the_output_folder_has_the_same_names_as_without_the_guard(fails):
    def crash():
        if fails:
            raise KeyboardInterrupt

    for name in ("plain", "guarded"):
        args = {**SAVING, "save_steps": 1, "max_steps": 2}
        built = kit.trainer(name, processing_class=kit.tokenizer(), args=args, eval_dataset=kit.rows(4, seed=1))
        built.add_callback(kit.AfterFirstStep(crash))
        if name == "guarded":
            trainguard.attach(built)
        with suppress(KeyboardInterrupt):
            built.train()
        built.evaluate()
    assert names("guarded") == names("plain") and bool(names("plain")) != fails
    assert kit.saved_report("guarded")["verdict"] == ("incomplete" if fails else "pass")


def test_a_run_that_is_stopped_adds_nothing_to_the_output_folder():
    kit.stopped(kit.trainer("out", data=kit.bad_rows()))
    assert names("out") == [] and kit.saved_report("out")["verdict"] == "fail"


def test_checking_a_guarded_trainer_is_no_run(work):
    trainguard.attach(built := kit.trainer("out", eval_dataset=kit.rows(4, seed=1), args={"eval_strategy": "steps"}))
    assert trainguard.check(built).verdict == "pass" and names(work) == ["out"]


@pytest.mark.parametrize("output", [".", "..", "../link"])
def test_a_working_directory_that_is_shipped_gets_nothing(work, tmp_path_factory, monkeypatch, output):
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path_factory.mktemp("state")))
    (work.parent / "link").symlink_to(work)
    assert run_folder.create(Path(output)).path.parent == state / "trainguard"
    assert names(work) == [] and len(run_folder.runs_of(Path(output))) == 1


def test_the_state_folder_is_not_used_where_that_is_shipped_too(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    assert run_folder.create(tmp_path).path.parent == scratch and names(tmp_path) == ["work"]


def test_a_working_directory_that_cannot_be_written_costs_no_report(tmp_path):
    Path(".trainguard").write_text("a file in the folder's place")
    report, built = train()
    built.save_model()
    assert report.verdict == "pass" and kit.run_folder("out").parent == tmp_path / "state/trainguard"
    assert "record-final" in repr(trainguard.verify("out"))


def test_runs_that_start_together_get_a_folder_each():
    with ThreadPoolExecutor(8) as pool:
        folders = {run.path for run in pool.map(run_folder.create, [Path("out")] * 24)}
    assert len(folders) == len(run_folder.runs_of(Path("out"))) == 24


@pytest.mark.parametrize("name", ["a b\nc", "ü" * 120, "-rf"])
def test_any_name_of_an_output_folder_will_do(work, name):
    assert run_folder.create(Path(name)).path.parent == work / ".trainguard"
    assert len(run_folder.runs_of(Path(name))) == 1


@pytest.mark.parametrize("text", ["", "[]", '{"output_dir": 1, "began": 1}', '{"output_dir": "a", "began": null}'])
def test_a_damaged_description_is_passed_over(text):
    (run_folder.create(Path("out")).path / "run.json").write_text(text)
    assert run_folder.runs() == []


def test_report_dir_is_exact_and_keeps_the_earlier_run(work, monkeypatch, caplog):
    monkeypatch.setenv("TRAINGUARD_REPORT_DIR", "from-variable")
    (work / "mine").mkdir()
    (work / "mine/notes.txt").write_text("mine")
    first = kit.trainer("out", data=kit.bad_rows())
    kit.stopped(first, report_dir="mine")
    train(report_dir="mine")[1].save_model()
    command = shlex.split(caplog.messages[-1].rpartition("run: ")[2])
    assert command == ["trainguard", "verify", "out", "--run", "mine"]
    assert "to check the model once it is saved, run: " in caplog.messages[-1]
    assert "record-final" in repr(trainguard.verify("out", run="mine"))
    first.evaluate(kit.rows(4, seed=1))  # It follows its files to where they were moved.
    reports = {path.parent == work / "mine": json.loads(path.read_text()) for path in work.rglob("report.json")}
    assert {is_latest: report["verdict"] for is_latest, report in reports.items()} == {True: "pass", False: "fail"}
    assert (work / "mine/notes.txt").exists() and sorted(path.name for path in work.iterdir()) == ["mine", "out"]
    train()
    assert (work / "from-variable/report.json").is_file()


def test_a_folder_of_the_first_release_is_read_and_continued():
    old = Path("out/_trainguard")
    kit.train(built := kit.trainer("out", args=SAVING), ignore=FEW_RULES, report_dir=old)
    built.save_model()
    kit.tokenizer().save_pretrained("out")
    shutil.rmtree(old / "parts")
    (old / "run.json").unlink()
    assert str(old / "record-final") in repr(trainguard.verify("out"))
    trainguard.attach(later := kit.trainer("out", args={"max_steps": 6}), ignore=FEW_RULES, report_dir=old)
    later.train(resume_from_checkpoint=True)
    assert json.loads((old / "report.json").read_text())["coverage"]["batches"] == 6


@pytest.mark.parametrize("value", ["", 3, "a\0b"])
def test_a_report_dir_that_is_no_path_is_refused(value):
    with pytest.raises(ValueError, match="report_dir must be the path of a folder"):
        trainguard.TrainGuardCallback(report_dir=value)
