"""A fault gets the same finding under a Trainer, a `LoopGuard` and an unedited loop with its own loss."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.utils import find_executable_batch_size
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SequentialSampler, default_collate

from tests import kit
from tests.distributed.launch import ENVIRONMENT, launch
from tests.runtime.test_loop import fresh_accelerator  # noqa: F401
from trainguard import LoopGuard, TrainGuardError
from trainguard.runtime.autopatch import AutoGuard

BAD_ROW, CLASSES = 13, 5
BATCH = (12, 13, 14, 15)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(32, 8), nn.Linear(8, CLASSES)

    def forward(self, input_ids):
        if input_ids.eq(31).any():
            raise ValueError("a reserved word")
        return self.head(self.words(input_ids).mean(1))


def rows(column="labels", **bad):
    data = [{"input_ids": torch.arange(i, i + 6), column: i % (CLASSES - 1)} for i in range(24)]
    data[BAD_ROW] |= bad
    return data


def out_of_memory(logits, y):
    if (y == CLASSES - 1).any():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    return functional.cross_entropy(logits, y)


def squared(logits, y):
    return (logits[:, 0] - y[y < CLASSES - 1]).square().mean()


def under_trainer(folder, data, loss):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            y = inputs.pop(next(key for key in inputs if key != "input_ids"))
            return loss(model(**inputs), y)

    args = {"max_steps": 6, "remove_unused_columns": False}
    built = kit.trainer(folder, Head(), data, default_collate, cls=Own, args=args)
    built._get_train_sampler = lambda *_: SequentialSampler(data)
    kit.train(built)


def loop(folder, data, loss, *, watches, held_out=(), around=nullcontext, epochs=1, cpu=True):
    accelerator, net = Accelerator(cpu=cpu, project_dir=folder), Head()
    net, optimizer, loader, other = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.1), DataLoader(data, 4), DataLoader(held_out, 4)
    )
    guard = LoopGuard(accelerator, net, optimizer) if watches else None
    watch = guard.watch if guard else iter

    def loss_of(batch):
        y = batch.pop(next(key for key in batch if key != "input_ids"))
        return loss(net(**batch), y)

    def epoch():
        for batch in watch(loader):
            accelerator.backward(loss_of(batch))
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(epochs):
        with around():
            epoch()
    with torch.no_grad():
        for batch in watch(other) if held_out else ():
            loss_of(batch)


def under_loop_guard(folder, data, loss, **options):
    loop(folder, data, loss, watches=True, **options)


def unedited(folder, data, loss, **options):
    with closing(AutoGuard()) as auto:
        try:
            loop(folder, data, loss, watches=False, **options)
        finally:
            auto.end_loop()


LOOPS = [under_loop_guard, unedited]
ENTROPY = functional.cross_entropy
FAULTS = {
    "label": (rows(labels=CLASSES), ENTROPY, "label-out-of-range", (BAD_ROW,)),
    "label of another name": (rows("y", y=CLASSES), ENTROPY, "label-out-of-range", (BAD_ROW,)),
    "computed label": (rows(labels=CLASSES - 1), lambda z, y: ENTROPY(z, y + 1), "label-out-of-range", BATCH),
    "id": (rows(input_ids=torch.arange(32, 38)), ENTROPY, "token-id-out-of-range", (BAD_ROW,)),
    "collator": (rows(input_ids=torch.arange(7)), ENTROPY, "batch-build-failed", None),
    "model": (rows(input_ids=torch.arange(26, 32)), ENTROPY, "forward-failed", None),
    "shapes in the loss": (rows(labels=CLASSES - 1), squared, "forward-failed", None),
    "memory": (rows(labels=CLASSES - 1), out_of_memory, "memory-would-not-fit", BATCH),
}


def errors(folder):
    return [finding for finding in kit.saved_report(folder)["findings"] if finding["severity"] == "error"]


def shown(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@pytest.mark.parametrize("way", [pytest.param(under_trainer, marks=pytest.mark.slow), *LOOPS])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_step_and_rows(tmp_path, way, fault):
    data, loss, rule, named = FAULTS[fault]
    with pytest.raises(Exception) as caught:
        way(tmp_path, data, loss)
    (finding,) = errors(tmp_path)
    assert (finding["rule"], finding["step"], finding["split"]) == (rule, 4, "train")
    assert BAD_ROW in finding["rows"] and named in (None, tuple(finding["rows"]))
    assert shown(caught.value).count(f"[{rule}]") == 1
    assert sys.gettrace() is None and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("way", LOOPS)
def test_a_label_beyond_a_custom_head_is_stopped_before_the_loss(tmp_path, way):
    with pytest.raises(TrainGuardError, match="give the head 6 outputs"):
        way(tmp_path, rows(labels=CLASSES), ENTROPY)


@pytest.mark.slow
@pytest.mark.parametrize("way", LOOPS)
@pytest.mark.parametrize("fault", ["label", "label of another name", "collator", "shapes in the loss", "memory"])
def test_a_fault_in_the_evaluation(tmp_path, way, fault):
    data, loss, rule, _ = FAULTS[fault]
    with pytest.raises(Exception, match=rule):
        way(tmp_path, data[:8], loss, held_out=data)
    assert [(each["rule"], each["step"], each["split"]) for each in errors(tmp_path)] == [(rule, 2, "eval")]


@pytest.mark.slow
@pytest.mark.parametrize("way", LOOPS)
def test_a_label_that_the_loss_replaces_is_no_fault(tmp_path, way):
    data = rows(labels=CLASSES)
    way(tmp_path, data, lambda z, y: ENTROPY(z, y.clamp(max=CLASSES - 1)), held_out=data[12:20])
    report = kit.saved_report(tmp_path)
    assert (report["verdict"], errors(tmp_path)) == ("pass", [])
    assert "label-out-of-range" in report["checked"]


class Enough(Exception):
    pass


@pytest.mark.parametrize("way", LOOPS)
@pytest.mark.parametrize("kind", [Enough, OSError, KeyboardInterrupt])
def test_an_exception_that_is_not_about_the_loss_is_no_finding(tmp_path, way, kind):
    def loss(logits, y):
        raise kind

    with pytest.raises(kind) as caught:
        way(tmp_path, rows(), loss)
    assert (kit.saved_report(tmp_path)["verdict"], shown(caught.value)) == ("incomplete", "")


@pytest.mark.parametrize("way", LOOPS)
def test_the_finding_goes_if_the_program_catches_the_exception_and_trains_on(tmp_path, way):
    caught = []

    @contextmanager
    def survives():
        try:
            yield
        except torch.OutOfMemoryError as error:
            caught.append(shown(error))

    def loss(logits, y):
        return (ENTROPY if caught else out_of_memory)(logits, y)

    way(tmp_path, rows(labels=CLASSES - 1), loss, around=survives, epochs=2)
    assert "Give the loader batch_size=2" in caught[0]
    assert (kit.saved_report(tmp_path)["verdict"], errors(tmp_path)) == ("pass", [])


@pytest.mark.slow
def test_a_search_for_the_batch_size_is_no_finding(tmp_path, caplog):
    @find_executable_batch_size(starting_batch_size=4)
    def train(size):
        under_loop_guard(tmp_path, rows(labels=CLASSES - 1), out_of_memory if size == 4 else ENTROPY)

    train()
    assert "memory-would-not-fit" not in caplog.text


SCRIPT = """
import sys, torch
from trainguard import LoopGuard

net = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
guard = LoopGuard(None, net, optimizer)
data = [{"x": torch.ones(3), sys.argv[1]: 2 * (row == 9) + row % 2} for row in range(12)]
for batch in guard.watch(torch.utils.data.DataLoader(data, 4)):
    torch.nn.functional.cross_entropy(net(batch["x"]), batch[sys.argv[1]]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize("column", ["y", "labels"])
def test_a_script_ends_with_the_finding(tmp_path, column):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py", column]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    traceback, _, finding = done.stderr.partition("error[label-out-of-range]")
    assert done.returncode == 1 and f"Label 3 in {column}" in finding, done.stderr
    assert finding.splitlines()[-1].startswith("trainguard fail: 1 error")
    assert column == "y" or traceback.count('File "') == 1


RANKS = """
import accelerate, torch

accelerator, net = accelerate.Accelerator(cpu=True), torch.nn.Linear(3, 2)
data = [{"input": torch.ones(3), "labels": 2 * (row == 29) + row % 2} for row in range(48)]
loader = torch.utils.data.DataLoader(data, 4)
net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
for batch in loader:
    labels = batch.pop("labels")
    logits = net(**batch)
    accelerator.gather(logits.detach())
    accelerator.backward(torch.nn.functional.cross_entropy(logits, labels))
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_one_ranks_label_stops_all_although_the_loss_has_a_collective(tmp_path):
    (tmp_path / "job.py").write_text(RANKS)
    result = launch("-m", "trainguard", "run", tmp_path / "job.py", torchrun=True)
    assert result.returncode and result.stdout.count("error[label-out-of-range]") == 1, result.stdout
    assert "step 4, rank 1, train row 29" in result.stdout
