"""An index in the user's own loss is stopped before its kernel, and a lost device is not trainguard's fault."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests import emulated_cuda, kit
from tests.gpu.devices import assert_usable, counting_syncs
from tests.runtime import test_loop_diagnoses as diagnoses
from tests.runtime.test_loop import fresh_accelerator  # noqa: F401
from trainguard import LoopGuard, TrainGuardError

pytestmark = pytest.mark.gpu

LOSSES = {
    "cross_entropy": functional.cross_entropy,
    "gather": lambda logits, y: -logits.log_softmax(-1).gather(-1, y[:, None]).mean(),
    "one_hot": lambda logits, y: -(logits.log_softmax(-1) * functional.one_hot(y, 5)).mean(),
    "scatter": lambda logits, y: -(logits.log_softmax(-1) * torch.zeros_like(logits).scatter_(1, y[:, None], 1)).mean(),
    "subscript": lambda logits, y: -logits.log_softmax(-1)[torch.arange(len(y)), y].mean(),
}


class TwoHeads(nn.Module):
    def __init__(self, loss=functional.cross_entropy):
        super().__init__()
        self.table, self.first, self.second, self.loss = nn.Embedding(32, 8), nn.Linear(8, 3), nn.Linear(8, 5), loss

    def forward(self, input_ids, labels=None, topic=None, topic_labels=None):
        hidden = self.table(input_ids).mean(1)
        if labels is None:
            return self.second(hidden)
        second = self.loss(self.second(hidden), topic_labels if topic is None else topic)
        return {"loss": functional.cross_entropy(self.first(hidden), labels) + second}


def two_heads(folder, loss, value, column="topic", row=13, **args):
    """The second column is all zeros in the first batches, so its values do not tell which head it is for."""
    data = [
        {"input_ids": torch.arange(i, i + 6), "labels": i % 3, column: value if i == row else i // 8} for i in range(24)
    ]
    args = {"use_cpu": False, "max_steps": 6, "per_device_train_batch_size": 4} | args
    torch.manual_seed(0)
    built = kit.trainer(folder, TwoHeads(loss), data, torch.utils.data.default_collate, args=args)
    built._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    return built


def loop(targets, loss=functional.cross_entropy, each_step=lambda: None):
    """A guard, and a function that trains under it on tuples."""
    net = TwoHeads().cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    guard = LoopGuard(None, net, optimizer)
    data = TensorDataset(torch.arange(len(targets) * 6).view(-1, 6) % 31, targets)

    def train():
        for ids, y in guard.watch(DataLoader(data, batch_size=4)):
            loss(net(ids.cuda()), y.cuda()).backward()
            optimizer.step()
            optimizer.zero_grad()
            each_step()

    return guard, train


@pytest.mark.parametrize("loss", LOSSES)
def test_a_second_column_of_labels_is_stopped_in_a_later_batch(tmp_path, loss):
    found = kit.stopped(two_heads(tmp_path, LOSSES[loss], 5))
    assert (found.rule, found.rows, found.step) == ("label-out-of-range", (13,), 4)
    assert (found.evidence["column"], found.evidence["label"], found.evidence["outputs"]) == ("topic", 5, 5)
    assert_usable()


@pytest.mark.parametrize("row", [1, 13])
def test_the_ignore_index_is_stopped_before_a_gather(tmp_path, row):
    found = kit.stopped(two_heads(tmp_path, LOSSES["gather"], -100, "topic_labels", row))
    assert (found.rule, found.rows, found.evidence["label"]) == ("label-out-of-range", (row,), -100)
    assert "test_own_loss.py" in found.location and "clamp" in found.fix
    assert_usable()


def test_a_value_that_the_loss_replaces_is_no_fault(tmp_path):
    def build():
        return two_heads(tmp_path, lambda logits, y: LOSSES["gather"](logits, y.clamp(min=0)), -100, "topic_labels")

    plain, guarded = build(), build()
    plain.train()
    kit.quiet(kit.train(guarded), "label-out-of-range")
    assert all(map(torch.equal, plain.model.parameters(), guarded.model.parameters()))


def test_a_label_in_a_tuple_is_stopped():
    targets = torch.arange(24) % 5
    targets[13] = 5
    guard, train = loop(targets)
    with pytest.raises(TrainGuardError):
        train()
    assert kit.only(guard.report, "label-out-of-range").rows == (13,)
    assert_usable()


@pytest.mark.parametrize("column", ["labels", "y"])
@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_label_that_an_unedited_loop_pops_is_stopped(tmp_path, fresh_accelerator, column, split):  # noqa: F811
    data = diagnoses.rows(column, **{column: diagnoses.CLASSES})
    train, held_out = (data, ()) if split == "train" else (data[:8], data)
    with pytest.raises(TrainGuardError) as caught:
        diagnoses.unedited(tmp_path, train, functional.cross_entropy, held_out=held_out, cpu=False)
    assert [(each.rule, each.split, each.rows) for each in caught.value.findings] == [
        ("label-out-of-range", split, (13,))
    ]
    assert_usable()


def test_a_value_that_was_harmless_once_costs_no_further_sync():
    def syncs(targets):
        counts = []
        with counting_syncs() as count:
            loop(targets, lambda z, y: LOSSES["gather"](z, y.clamp(min=0)), lambda: counts.append(count()))[1]()
        return counts[-1] - counts[2]

    targets = torch.arange(32) % 5
    assert syncs(targets.masked_fill(targets == 4, -1)) == syncs(targets)


@pytest.fixture
def device():
    """The state of a device that can be revived."""
    if not emulated_cuda.is_installed():
        pytest.skip("a real device's context would stay lost")
    yield emulated_cuda.state()
    was_lost, emulated_cuda.state().asserted = emulated_cuda.state().asserted, False
    assert was_lost


def computed(logits, y):
    return functional.cross_entropy(logits, y + 1)


def assert_not_blamed(report):
    assert report.verdict == "fail"
    assert not [entry for entry in report.skipped if "itself" in entry.reason]


def test_a_computed_index_is_found_on_the_host_after_its_kernel(tmp_path, device):
    built = two_heads(tmp_path, computed, 4)
    callback = kit.guard(built)
    with pytest.raises(TrainGuardError):
        built.train()
    found = kit.only(callback.report, "label-out-of-range")
    assert (found.step, found.evidence["label"]) == (4, 5) and 13 in found.rows
    assert_not_blamed(callback.report)


def test_a_loop_that_loses_its_device_gets_a_finding(device):
    targets = torch.arange(24) % 4
    targets[13] = 4
    guard, train = loop(targets, computed)
    with pytest.raises(RuntimeError, match="device-side assert"):
        train()
    found = kit.only(guard.report, "forward-failed")
    assert found.rows == (12, 13, 14, 15) and "batch.1 0 to 4" in found.message
    assert_not_blamed(guard.report)


def test_a_fault_that_surfaces_at_the_guards_own_read_is_the_runs(device):
    net = TwoHeads().cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    guard = LoopGuard(None, net, optimizer)
    data = TensorDataset(torch.arange(144).view(-1, 6) % 31, torch.arange(24) % 5)
    with pytest.raises(TrainGuardError, match="A GPU kernel failed"):
        for number, (ids, y) in enumerate(guard.watch(DataLoader(data, batch_size=4))):
            functional.cross_entropy(net(ids.cuda()), y.cuda()).backward()
            device.asserted = number == 3
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert kit.only(guard.report, "forward-failed").rows == tuple(range(8, 16))
    assert_not_blamed(guard.report)
