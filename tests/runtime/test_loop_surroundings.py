"""What the guard learns of a loop without being told: where it saves, its tokenizer, and its other evaluations."""

import shlex
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from torch.utils.data import DataLoader, Subset

import trainguard
from tests import kit
from tests.runtime.test_loop import Loop, fresh_accelerator  # noqa: F401
from trainguard import LoopGuard, cli
from trainguard.checks.monitor import Monitor
from trainguard.engine import run_folder
from trainguard.runtime import loop_guards
from trainguard.runtime.autopatch import AutoGuard
from trainguard.runtime.prepared import processor_of, used_by

RECORD = ["saved-model-differs"]


@pytest.fixture(autouse=True)
def _own_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Plain:
    def __init__(self, select=RECORD, **settings):
        self.model, self.loader = kit.classifier(), DataLoader(kit.topics(8), 4, collate_fn=kit.labelled)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.guard = LoopGuard(None, self.model, self.optimizer, select=select, **settings)

    def epoch(self, after_step=lambda: None):
        self.model.train()
        for batch in self.guard.watch(self.loader):
            self.model(**batch).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            after_step()
        return self


def command_in(caplog):
    return shlex.split(caplog.messages[-1].partition(", run: trainguard ")[2])


def assert_compared(arguments, capfd):
    assert cli.run([*arguments, "--select", *RECORD]) == 0
    said = "".join(capfd.readouterr())
    assert "no record" not in said and "none was found" not in said, said


@pytest.mark.parametrize(
    ("save", "settings", "command"),
    [
        (lambda net: net.save_pretrained("my model"), {}, ["my model"]),
        (lambda net: net.save_pretrained(save_directory=Path("out")), {"report_dir": "kept"}, ["out", "--run", "kept"]),
        (lambda net: torch.save(net.state_dict(), "best.pt"), {}, [".", "--allow-pickle"]),
    ],
)
def test_the_last_line_has_a_command_that_verifies_what_was_saved(caplog, capfd, save, settings, command):
    before = hf.PreTrainedModel.save_pretrained, DataLoader.__iter__
    loop = Plain(**settings).epoch()
    save(loop.model)
    loop.guard.close()
    assert command_in(caplog) == ["verify", *command]
    assert_compared(command_in(caplog), capfd)
    assert before == (hf.PreTrainedModel.save_pretrained, DataLoader.__iter__)


def test_other_models_and_removed_folders_are_not_named(caplog):
    loop = Plain().epoch()
    loop.model.bert.save_pretrained("part")
    kit.classifier().save_pretrained("teacher")
    torch.save(loop.optimizer.state_dict(), "adam.pt")
    loop.model.save_pretrained("upload")
    shutil.rmtree("upload")
    loop.guard.close()
    assert command_in(caplog) == ["verify", "SAVED_FOLDER"]
    assert not run_folder.runs_of(Path("part")) and not run_folder.runs_of(Path("teacher"))


@pytest.mark.slow
def test_an_unedited_loop_is_found_by_each_folder_that_it_saved(tmp_path, caplog, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    with closing(AutoGuard(select=RECORD)) as auto:
        (loop := Loop(False)).run()
        loop.accelerator.save_model(loop.model, "final")
        loop.accelerator.save_state("state")
        auto.end_loop()
    assert command_in(caplog) == ["verify", "final"]
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert run_folder.runs_of(Path("state")) == run_folder.runs_of(Path("final")) != []
    assert not trainguard.diff("final", "state").differences


def test_a_model_that_is_saved_within_an_epoch_is_recorded():
    loop, steps = Plain(), iter(range(1, 5))
    for _ in range(2):
        loop.epoch(lambda: loop.model.save_pretrained(f"step-{next(steps)}"))
    loop.guard.close()
    report = trainguard.verify("step-3", select=RECORD)
    assert report.verdict == "pass" and "this is step 3, not step 4" in kit.only(report, *RECORD).message
    kit.classifier().save_pretrained("step-4")
    assert trainguard.verify("step-4", select=RECORD).verdict == "fail"


def test_under_run_the_page_is_not_written_after_each_short_epoch(monkeypatch):
    monkeypatch.setattr(loop_guards, "is_under_run", True)
    loop = Plain(["nonfinite-update"], report_dir="kept").epoch().epoch()
    assert not Path("kept/report.html").exists()
    loop.guard.close()
    assert Path("kept/report.html").exists()
    assert len(list(loop.guard.watch(loop.loader))) == 2


class Holder(list):
    def __init__(self, held):
        super().__init__([0])
        self.held = held

    def collate(self, rows):
        raise AssertionError("the user's code is not called")


@pytest.mark.parametrize(
    "options",
    [
        lambda held: {"dataset": [0], "collate_fn": hf.DataCollatorWithPadding(held)},
        lambda held: {"dataset": [0], "collate_fn": lambda rows: held.pad(rows)},
        lambda held: {"dataset": [0], "collate_fn": partial(print, tokenizer=held)},
        lambda held: {"dataset": [0], "collate_fn": Holder(held).collate},
        lambda held: {"dataset": Subset(Holder(held), [0])},
    ],
)
@pytest.mark.parametrize("make", [kit.tokenizer, hf.Wav2Vec2FeatureExtractor])
def test_the_tokenizer_or_processor_is_found_in_the_loader(options, make):
    assert used_by([DataLoader(**options(held := make()))], torch.nn.Identity()) is held


def test_of_two_tokenizers_in_the_script_only_the_models_is_taken():
    net, own, other = kit.model(), kit.tokenizer(name_or_path="student"), kit.tokenizer(name_or_path="teacher")

    def script(first, second):  # pytest makes a function with an `assert` call `locals()`, and such a one is not read.
        return processor_of([], net)

    assert script(own, other) is None
    net.config._name_or_path = "student"
    assert script(own, other) is own


class Listener(Monitor):
    def prepare(self):
        self.heard = []

    def evaluation_start(self, evaluation):
        self.heard.append("start")

    def evaluation_batch(self, batch):
        self.heard.append(batch.array("labels").tolist())

    def evaluation_end(self, evaluation):
        self.heard.append("end")


def heard_in(evaluate):
    loop = Plain().epoch()
    guard = loop.guard._driver.hooks.guard
    guard.monitors._add(listener := Listener(guard.run, guard.reporter))
    evaluate(loop.model.eval(), DataLoader(kit.topics(6, seed=1), 4, collate_fn=kit.labelled), loop)
    heard = listener.heard[:]
    assert not loop.model._forward_pre_hooks
    loop.guard.close()
    return heard


@torch.no_grad()
def pops(net, loader, loop):
    assert len(iter(loader)) == 2
    for batch in loader:
        batch.pop("labels")
        net(**batch)


def prepared(net, loader, loop):
    for batch in Accelerator(cpu=True).prepare(loader):
        with torch.inference_mode():
            net(**batch)


@torch.no_grad()
def watched(net, loader, loop):
    for batch in loop.guard.watch(loader):
        net(**batch)


@pytest.mark.parametrize("evaluate", [pops, prepared, watched])
def test_an_evaluation_reaches_the_monitors_once(evaluate):
    assert heard_in(evaluate) == ["start", [0, 1, 2, 0], [1, 2], "end"]


@pytest.mark.parametrize(
    "body",
    [
        lambda net, loader, loop: next(iter(loader)),
        lambda net, loader, loop: [net(**batch) for batch in loader],
        torch.no_grad()(lambda net, loader, loop: [net(**batch) for batch in list(loader)]),
        torch.no_grad()(lambda net, loader, loop: [net(**batch) for batch in loop.loader]),
        torch.no_grad()(lambda net, loader, loop: [net.train()(**batch) for batch in loader]),
        torch.no_grad()(lambda net, loader, loop: [net(batch["input_ids"].flip(0)) for batch in loader]),
    ],
    ids=["peek", "with gradients", "read first", "training rows", "training mode", "other inputs"],
)
def test_other_uses_of_a_loader_are_no_evaluation(body):
    assert heard_in(body) == []
