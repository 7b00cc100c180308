"""Accelerate loops under `trainguard run`, which know nothing of the guard."""

import gc
import weakref
from contextlib import closing
from itertools import cycle, islice

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from tests import kit
from tests.runtime.test_loop import Loop, fresh_accelerator  # noqa: F401
from trainguard.runtime.autopatch import AutoGuard


@pytest.fixture
def auto():
    with closing(AutoGuard()) as guard:
        yield guard
        guard.end_loop()


def report(folder):
    return kit.saved_report(folder)


def update(loop, loss):
    loop.accelerator.backward(loss)
    loop.optimizer.step()
    loop.optimizer.zero_grad()


def epochs(loop):
    loop.run()


def no_loader(loop):
    for batch in [kit.collate(kit.rows(4, seed=seed)) for seed in range(4)]:
        update(loop, loop.model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss)


def peeks_and_cycles(loop):
    next(iter(loop.loader))
    for batch in islice(cycle(loop.loader), 9):
        update(loop, loop.model(**batch).loss)


def two_loaders(loop):
    for first, second in zip(loop.loader, loop.held_out, strict=False):
        update(loop, loop.model(**first).loss + loop.model(**second).loss)


def generates_and_makes_its_labels(loop):
    for batch in loop.loader:
        loop.model.generate(batch["input_ids"][:, :2], max_new_tokens=2)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        update(loop, loop.model(batch["input_ids"], batch["attention_mask"], labels=labels).loss)


def attacks(loop):
    for batch in loop.loader:
        for _ in range(2):
            noisy = loop.model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
            loop.model.eval()(inputs_embeds=noisy, labels=batch["labels"]).loss.backward()
            loop.optimizer.zero_grad()
        update(loop, loop.model.train()(**batch).loss)


@pytest.mark.parametrize(
    "body", [attacks, epochs, no_loader, peeks_and_cycles, two_loaders, generates_and_makes_its_labels]
)
def test_a_healthy_loop_is_guarded_and_unchanged(tmp_path, body):
    body(plain := Loop(False))
    expected = plain.weights(), kit.random_state()
    with closing(AutoGuard((told := []).append)) as auto:
        body(loop := Loop(False, project_dir=tmp_path))
        auto.end_loop()
    assert (loop.weights(), kit.random_state()) == expected
    seen = report(tmp_path)
    assert (seen["verdict"], seen["findings"], told) == ("pass", [], ["guarded"])
    assert {"token-id-out-of-range", "nonfinite-update"} <= set(seen["checked"])
    assert body is attacks or "padding-leak" in seen["checked"]  # Its first passes have no token ids to probe with.
    assert "_call_impl" not in vars(loop.model)


def test_a_bad_id_is_stopped_with_its_row(auto):
    finding = Loop(False, data=kit.bad_rows()).stopped()
    assert (finding.rule, finding.rows) == ("token-id-out-of-range", (11,))


def test_a_bad_id_that_the_loops_body_writes(auto):
    def spoils(model, batch):
        batch["input_ids"][0, 1] = 999
        return model(**batch).loss

    assert Loop(False).stopped(loss=spoils).rule == "token-id-out-of-range"


def test_a_nan_gradient_never_reaches_the_weights(auto):
    loop = Loop(False)
    before = loop.weights()
    assert loop.stopped(loss=lambda model, batch: model(**batch).loss * torch.nan).rule == "nonfinite-update"
    assert loop.weights() == before


def test_an_interrupted_loop_is_incomplete(auto, tmp_path):
    def interrupts(model, batch):
        model(**batch)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Loop(False, project_dir=tmp_path).run(interrupts)
    assert report(tmp_path)["verdict"] == "incomplete"


def test_a_loop_with_a_guard_of_its_own_is_guarded_once(auto, caplog):
    (loop := Loop()).run()
    assert loop.guard.report.coverage.batches == 12
    assert caplog.text.count("watching this loop") == 1


def test_a_trainer_is_not_also_guarded_as_a_loop(auto, tmp_path, caplog):
    kit.trainer(tmp_path).train()
    assert report(tmp_path)["coverage"]["batches"] == 4
    assert "watching this loop" not in caplog.text


def test_a_model_that_the_program_drops_is_freed(auto, caplog):
    (loop := Loop(False)).run()
    model = weakref.ref(loop.model.lm_head)
    del loop
    gc.collect()
    assert model() is None
    assert "trainguard pass" in caplog.text


def regression(folder, prepare=lambda net: net, then=lambda net: net, call=lambda net, x: net(x)):
    torch.manual_seed(0)
    torch._dynamo.reset()
    accelerator, net = Accelerator(cpu=True, project_dir=folder), prepare(torch.nn.Sequential(torch.nn.Linear(3, 1)))
    loader = DataLoader(TensorDataset(torch.randn(16, 3), torch.randn(16, 1)), 4)
    net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
    model = then(net) or net
    for x, y in loader:
        accelerator.backward((call(model, x) - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if not isinstance(net, torch.jit.ScriptModule) and model is net and net._compiled_call_impl is None:
        torch.jit.trace(net, x)
    return [weight.tolist() for weight in net.parameters()]


WHOLE = {"backend": "eager", "fullgraph": True}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "trainguard pass"),
        ({"prepare": torch.jit.script}, "trainguard pass"),
        ({"then": lambda net: torch.compile(net, **WHOLE)}, "trainguard pass"),
        ({"then": lambda net: net.compile(backend="eager")}, "stops watching"),
        ({"call": torch.compile(lambda net, x: net(x), **WHOLE)}, "stops watching"),
    ],
)
def test_compiled_scripted_and_traced_models_run_as_they_would(tmp_path, caplog, options, said):
    expected = regression(tmp_path, **options)
    with closing(AutoGuard()) as auto:
        assert regression(tmp_path, **options) == expected
        auto.end_loop()
    assert said in caplog.text
