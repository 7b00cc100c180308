"""The guard of a loop keeps none of the program's objects, and leaves its other threads and its libraries alone."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import kit
from tests.runtime.test_loop import fresh_accelerator  # noqa: F401
from tests.runtime.test_unedited_loop import auto  # noqa: F401
from trainguard import LoopGuard
from trainguard.compat.torch_.host_copy import HostCopy
from trainguard.runtime import monitor_set


def parts():
    net = nn.Linear(3, 2)
    return net, torch.optim.SGD(net.parameters(), 0.1), DataLoader(TensorDataset(torch.randn(8, 3)), 4)


@pytest.mark.usefixtures("auto")
def test_a_variable_that_is_deleted_after_prepare_is_freed():
    teacher = nn.Linear(3, 2)
    alive = weakref.ref(teacher)
    prepared = Accelerator(cpu=True).prepare(*parts())
    del teacher
    assert alive() is None and prepared


@pytest.mark.usefixtures("auto")
def test_a_dict_from_locals_is_not_refilled():
    def main(rate=0.1):
        settings, given = locals(), parts()
        Accelerator(cpu=True).prepare(*given)
        return settings

    assert main() == {"rate": 0.1}


def test_a_save_in_another_thread_does_not_read_the_model_that_trains(tmp_path):
    net = kit.model()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    guard = LoopGuard(None, net, optimizer, report_dir=tmp_path / "report")
    with ThreadPoolExecutor(1) as pool:
        for batch in guard.watch(DataLoader(kit.rows(8), 4, collate_fn=kit.collate)):
            net(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            pool.submit(torch.save, copy.deepcopy(net.state_dict()), tmp_path / "model.pt").result()
            assert not list(tmp_path.glob("report/record-*"))
    guard.close()
    assert guard.report.verdict == "pass"


def test_no_copy_of_the_inputs_waits_for_the_update():
    net = nn.Linear(1001, 2)
    guard = LoopGuard(None, net, torch.optim.SGD(net.parameters(), 0.1), select=["results"])
    loader = DataLoader(TensorDataset(torch.randn(48, 1001), torch.arange(48) % 2), 4)
    for number, (audio, labels) in enumerate(guard.watch(loader), 1):  # All are accumulated for one update.
        nn.functional.cross_entropy(net(audio), labels).backward()
        if number == len(loader):
            copies = [each for each in gc.get_objects() if type(each) is HostCopy and each.get().shape == audio.shape]
    guard.close()
    assert len(copies) <= 1


def test_a_family_that_cannot_be_imported_costs_no_run(monkeypatch):
    monkeypatch.delenv("TRAINGUARD_RERAISE")
    monkeypatch.setattr(monitor_set, "_of_family", monitor_set._of_family.__wrapped__)
    monkeypatch.setitem(sys.modules, "trainguard.checks.saved.monitors.records", None)
    monkeypatch.delitem(sys.modules, "trainguard.checks.saved.monitors", raising=False)
    net, optimizer, loader = parts()
    guard = LoopGuard(None, net, optimizer)
    for (inputs,) in guard.watch(loader):
        net(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    guard.close()
    assert guard.report.verdict == "incomplete" and guard.report.checked
    assert any(each.rule == "saved" and "itself failed" in each.reason for each in guard.report.skipped)


@pytest.mark.parametrize("ending", ["close", "exception"])
def test_the_patches_end_with_the_guard(ending):
    def patchable():
        owners = DataLoader, torch.utils.data.dataloader._BaseDataLoaderIter, torch.serialization, torch.Tensor
        return [dict(vars(each)) for each in (*owners, hf.PreTrainedModel, Accelerator)], sys.gettrace(), sys.excepthook

    def train():
        guard = LoopGuard(None, net, optimizer)
        for (inputs,) in guard.watch(loader):
            net(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for (held_out,) in DataLoader(TensorDataset(torch.randn(4, 3)), 4):
                    assert b"trainguard." not in pickle.dumps(copy.deepcopy(net))
                    net.eval()(held_out)
            net.train()
            if ending == "exception":
                raise KeyError
        guard.close()

    gc.collect()
    (net, optimizer, loader), before = parts(), patchable()
    try:
        train()
    except KeyError:
        assert ending == "exception"
    gc.collect()
    assert patchable() == before and not (net._forward_hooks or net._forward_pre_hooks)
