"""`del trainer` frees the model at once, as it does without the guard."""

import gc
import multiprocessing
import weakref

import pytest
import torch

import trainguard
from callbacks.rescue import Rescue
from tests import kit

EVERYTHING = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture(autouse=True)
def _no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def stock(folder):
    return kit.trainer(folder, processing_class=kit.tokenizer(), eval_dataset=kit.rows(4, seed=1), args=EVERYTHING)


def own_model(folder):
    return kit.trainer(folder, kit.PlainLM(), eval_dataset=kit.rows(4, seed=1))


def own_loss(folder):
    def loss(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])

    return kit.trainer(folder, compute_loss_func=loss, eval_dataset=kit.rows(4, seed=1))


def is_freed(build, folder, calls, guard):
    built = build(folder)
    if guard is not None:
        built.add_callback(guard)
    for call in calls:
        getattr(built, call)()
    parts = [weakref.ref(each) for each in (built, *built.model.parameters())]
    del built
    return not any(part() is not None for part in parts)


@pytest.mark.parametrize("calls", [(), ("train",), ("evaluate",), ("train", "evaluate")], ids="+".join)
@pytest.mark.parametrize("build", [stock, own_model, own_loss])
def test_the_model_goes_with_the_trainer_although_the_callback_is_kept(tmp_path, build, calls):
    guard = trainguard.TrainGuardCallback()
    assert is_freed(build, tmp_path, calls, guard)
    assert guard.report.verdict == ("pass" if calls else "incomplete")


def test_persistent_workers_end_with_the_trainer(tmp_path):
    args = {**EVERYTHING, "dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    others = set(multiprocessing.active_children())
    kit.train(built := kit.trainer(tmp_path, eval_dataset=kit.rows(4, seed=1), args=args))
    assert set(multiprocessing.active_children()) > others
    del built
    assert set(multiprocessing.active_children()) <= others


class Keeps(trainguard.TrainGuardCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.model = kwargs["model"]
        super().on_train_begin(args, state, control, **kwargs)


@pytest.mark.parametrize("kind", [Keeps, Rescue])
def test_a_callback_that_keeps_the_model_frees_it_when_deleted(tmp_path, kind):
    built = kit.trainer(tmp_path, callbacks=[kind()])
    built.train()
    weight = weakref.ref(next(built.model.parameters()))
    del built
    assert weight() is None


def test_a_loop_guard_logs_its_verdict_and_frees_the_model_when_deleted(tmp_path, caplog):
    def train():
        net = torch.nn.Sequential(torch.nn.Embedding(64, 16), torch.nn.Linear(16, 64))
        optimizer = torch.optim.AdamW(net.parameters())
        guard = trainguard.LoopGuard(None, net, optimizer, report_dir=tmp_path)
        for ids in guard.watch(torch.utils.data.DataLoader(torch.randint(64, (16, 12)), 4)):
            torch.nn.functional.cross_entropy(net(ids[:, :-1]).transpose(1, 2), ids[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weakref.ref(net[0].weight)

    assert train()() is None
    assert caplog.messages[0] == "trainguard is watching this loop"
    assert caplog.messages[-1].startswith("trainguard pass: no findings; checked 4 batches")
    assert (tmp_path / "report.html").is_file()
