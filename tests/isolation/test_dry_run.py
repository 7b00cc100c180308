"""Nothing that an experiment does reaches the process that asked for it."""

import multiprocessing
import os
import queue
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from torch._subclasses.fake_tensor import FakeTensor

import trainguard
from tests import kit
from trainguard.isolation.dry_run import DryRun, Stalled, Unavailable, UserCodeError, user_code
from trainguard.probes import model_dry_run


def test_the_child_continues_the_random_streams_and_leaves_them_where_they_were():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert DryRun().run(draw) == draw()


def test_shared_memory_is_private_to_the_child(tmp_path):
    value, tensor = multiprocessing.RawValue("i", 1), torch.ones(4).share_memory_()
    mapped = np.memmap(tmp_path / "mapped", np.int32, "w+", shape=4)

    def write():
        value.value += 1
        tensor.add_(1)
        mapped[:] += 2
        return value.value, tensor[0].item(), int(mapped[0])

    assert DryRun().run(write) == (2, 2, 2)
    assert (value.value, tensor[0].item(), mapped[0]) == (1, 1, 0)


def test_open_files_keep_their_content_and_position(tmp_path, capfd):
    (tmp_path / "rows").write_text("abc")
    with (tmp_path / "rows").open("rb", buffering=0) as rows, (tmp_path / "log").open("wb", buffering=0) as log:

        def use():
            log.write(b"from the child")
            os.write(1, b"from the child")
            return rows.read(1)

        assert (rows.read(1), DryRun().run(use), rows.read(1)) == (b"a", b"b", b"b")
    assert (tmp_path / "log").read_bytes() == b""
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda path: path.write_text("new"), "writes to"),
        (lambda path: path.unlink(), "writes to"),
        (lambda path: path.rename(path.with_name("moved")), "writes to"),
        (lambda path: shutil.rmtree(path.parent, ignore_errors=True), "writes to"),
        (lambda path: Path(tempfile.mkstemp()[1]).replace(path), "writes to"),
        (lambda path: subprocess.run([sys.executable, "-c", ""]), "starts a program"),
        (lambda path: os._exit(3), "died"),
        (lambda path: sys.exit(3), "SystemExit"),
    ],
)
def test_a_lasting_side_effect_ends_the_experiment(tmp_path, action, words):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(Unavailable, match=words):
        DryRun().run(lambda: action(path))
    assert path.read_text() == "old"


def test_the_scratch_folder_can_be_written_and_is_removed():
    def write():
        (path := Path(tempfile.gettempdir()) / "note").write_text("text")
        return path

    assert not DryRun().run(write).parent.exists()


def test_waiting_for_a_thread_of_the_parent_is_given_up():
    answers = queue.Queue()
    timer = threading.Timer(60, answers.put, [1])
    timer.start()
    with pytest.raises(Stalled, match="waits for a thread"):
        DryRun().run(answers.get)
    timer.cancel()


def test_only_an_exception_in_user_code_is_a_user_code_error():
    def theirs():
        with user_code():
            raise KeyError("column")

    with pytest.raises(UserCodeError, match="column"):
        DryRun().run(theirs)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        DryRun().run(lambda: 1 / 0)


def evaluated(folder, **kwargs):
    return kit.trainer(folder, eval_dataset=kit.rows(4), args={"eval_strategy": "epoch"}, **kwargs)


@pytest.mark.parametrize("lacking", ["fork", "scratch folder"])
def test_without_dry_runs_the_run_is_unchanged_and_the_report_says_so(tmp_path, monkeypatch, lacking):
    if lacking == "fork":
        monkeypatch.delattr(os, "fork")
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    report = kit.assert_unchanged(lambda: evaluated(tmp_path), "pass" if lacking == "fork" else "incomplete")
    assert "eval-would-fail" in {entry.rule for entry in report.skipped}


def test_no_fake_tensor_reaches_the_users_objects_or_a_raw_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(model_dry_run, "MAX_REAL_PASS_WORK", 0)
    tables, net = {}, kit.PlainLM()

    def kernel(module, args):
        if tables.setdefault("scale", args[0].detach() * 0 + 1) is not None and args[0].data_ptr() == 0:
            raise AssertionError("a kernel was given a null pointer")

    net.mixer.register_forward_pre_hook(kernel)
    built = kit.trainer(tmp_path, net, kit.rows(16, 8, 8), args={"gradient_accumulation_steps": 2})
    assert kit.loud(trainguard.check(built)) == []
    assert tables == {}
    report = kit.train(built)
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert not isinstance(tables["scale"], FakeTensor)


def test_a_flag_set_by_the_loss_stops_the_run_at_the_same_step(tmp_path):
    class Stops(hf.Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            self.control.should_training_stop |= self.calls == 3
            return super().compute_loss(*args, **kwargs)

    built = evaluated(tmp_path, cls=Stops)
    assert kit.train(built).coverage.batches > 0
    assert built.state.global_step == 3
