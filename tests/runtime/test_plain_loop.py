"""`LoopGuard` without an accelerator."""

import json

import pytest
import torch
from accelerate.state import PartialState
from torch.utils.data import DataLoader
from transformers import get_scheduler, set_seed

from tests import kit
from tests.distributed.launch import launch
from trainguard import LoopGuard, TrainGuardError


class Loop:
    def __init__(self, guarded=True, data=None, optimizer=torch.optim.AdamW, **options):
        self.model = kit.model()
        set_seed(0)
        self.optimizer = optimizer(self.model.parameters(), **options)
        self.loader = DataLoader(data or kit.rows(40), 4, shuffle=True, collate_fn=kit.collate)
        self.guard = LoopGuard(None, self.model, self.optimizer, kit.tokenizer()) if guarded else None
        self.watch = self.guard.watch if guarded else iter

    def run(self, *, every=1, scale=None, clip=False, dtype=None, without=()):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, backoff_factor=1 / 16, enabled=bool(scale))
        schedule, losses = get_scheduler("linear", self.optimizer, 1, 20 // every), []
        for _ in range(2):
            self.model.train()
            for number, batch in enumerate(self.watch(self.loader), 1):
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = self.model(**batch).loss
                scaler.scale(loss / every).backward()
                if number % every == 0 and "step" not in without:
                    if clip:
                        scaler.unscale_(self.optimizer)
                        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                    scaler.step(self.optimizer)
                    scaler.update()
                    schedule.step()
                    if "zero_grad" not in without:
                        self.optimizer.zero_grad()
            self.model.eval()
            with torch.no_grad():
                held_out = DataLoader(kit.rows(6, seed=1), 4, collate_fn=kit.collate)
                losses += [self.model(**batch).loss.item() for batch in self.watch(held_out)]
        return self.weights(), losses, scaler.get_scale(), kit.random_state()

    def weights(self):
        return [weight.tolist() for weight in self.model.parameters()]

    def stopped(self, **kwargs):
        with pytest.raises(TrainGuardError) as caught:
            self.run(**kwargs)
        (finding,) = caught.value.findings
        return finding


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(
    ("fused", "options"),
    [
        (False, {}),
        (False, {"every": 2, "clip": True, "dtype": torch.bfloat16}),
        (False, {"scale": 2.0**28, "dtype": torch.float16}),
        (False, {"scale": 2.0**28, "dtype": torch.float16, "every": 2, "clip": True}),
        (True, {"scale": 2.0**28, "dtype": torch.float16}),
    ],
)
def test_a_healthy_loop_is_unchanged(fused, options):
    PartialState._reset_state()
    before = torch.amp.GradScaler.scale, torch.amp.GradScaler.step, torch.Tensor.backward
    outcome = (loop := Loop(fused=fused)).run(**options)
    assert outcome == Loop(False, fused=fused).run(**options)
    assert outcome[2] < options.get("scale", 2)  # Steps were skipped.
    report, loop.guard, loop.watch = loop.guard.report, None, None
    assert (report.verdict, report.findings, report.coverage.batches) == ("pass", [], 24)
    assert {"gradients-mishandled", "nonfinite-update", "label-shift"} <= set(report.checked)
    assert before == (torch.amp.GradScaler.scale, torch.amp.GradScaler.step, torch.Tensor.backward)
    assert not PartialState._shared_state


@pytest.mark.parametrize("divisor", [None, 1])
def test_the_recorded_loss_has_no_scale(divisor):
    loop, scaler, losses = Loop(), torch.amp.GradScaler("cpu"), []
    for batch in loop.watch(loop.loader):
        losses.append(loop.model(**batch).loss)
        scaled = scaler.scale(losses[-1])
        (scaled / divisor if divisor else scaled).backward()
        scaler.step(loop.optimizer)
        scaler.update()
        loop.optimizer.zero_grad()
    assert [point[1] for point in loop.guard.report._data.losses.points] == [loss.item() for loss in losses]


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": torch.optim.LBFGS, "lr": 0.01, "max_iter": 2}])
def test_a_step_with_a_closure(optimizer):
    def run(loop):
        for batch in loop.watch(loop.loader):

            def closure(batch=batch):
                loop.optimizer.zero_grad()
                (loss := loop.model(**batch).loss).backward()
                return loss

            loop.optimizer.step(closure)
            loop.optimizer.zero_grad()
        return loop.weights()

    outcome = run(loop := Loop(**optimizer))
    assert outcome == run(Loop(False, **optimizer))
    kit.quiet(loop.guard.report, "gradients-mishandled")


def test_a_second_optimizer_may_step_and_clear_first():
    loop = Loop(optimizer=lambda parameters: torch.optim.AdamW(list(parameters)[:-1]))
    other = torch.optim.SGD(loop.model.lm_head.parameters(), 0.1)
    for batch in loop.watch(loop.loader):
        loop.model(**batch).loss.backward()
        for optimizer in (other, loop.optimizer):
            optimizer.step()
            optimizer.zero_grad()
    kit.quiet(loop.guard.report, "gradients-mishandled")


def test_a_bad_id_is_named_with_its_row():
    finding = Loop(data=kit.bad_rows()).stopped()
    assert (finding.rule, finding.rows) == ("token-id-out-of-range", (11,))


@pytest.mark.parametrize("clip", [False, True])
def test_a_nan_gradient_never_reaches_the_weights(clip):
    loop = Loop()
    before = loop.weights()
    loop.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    finding = loop.stopped(clip=clip)
    assert (finding.rule, finding.step, finding.location) == ("nonfinite-update", 1, "model.norm.weight")
    assert loop.weights() == before


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scaler_that_skips_every_step_is_named():
    loop = Loop()
    loop.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    loop.run(scale=2.0**100)
    assert kit.only(loop.guard.report, "nonfinite-update").evidence == {"skipped": 20}


@pytest.mark.parametrize("call", ["zero_grad", "step"])
def test_a_missing_call_is_named_without_an_accelerator(call):
    (loop := Loop()).run(without=[call])
    finding = kit.only(loop.guard.report, "gradients-mishandled")
    assert call in finding.message and "accelerat" not in finding.message + finding.fix


@pytest.mark.slow
def test_ranks_in_a_process_group_of_their_own(tmp_path):
    result = launch("tests/distributed/plain_ranks.py", tmp_path, torchrun=True)
    assert result.returncode == 0, result.stdout
    for rank in range(2):
        seen = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert seen["healthy"] == [True, "pass", [], True]
        assert seen["bad id"] == [["token-id-out-of-range", [11], 2]]
        assert "DistributedDataParallel" in seen["unwrapped"]["launch-mismatch"]
        assert "accelerat" not in seen["same data"]["ranks-share-data"].lower()


@pytest.mark.parametrize("given", [False, True])
def test_the_given_scheduler_is_checked_where_a_search_finds_two(given):
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters())
    unused, scheduler = (get_scheduler("linear", optimizer, 0, steps) for steps in (1000, 4))
    guard = LoopGuard(None, net, optimizer, scheduler=scheduler if given else None, select=["schedule-misfits-run"])
    for batch in guard.watch(DataLoader(kit.rows(48), 4, collate_fn=kit.collate)):
        net(**batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert unused.optimizer is optimizer
    assert kit.loud(guard.report) == ["schedule-misfits-run"] * given


def test_a_scheduler_of_the_wrong_type_is_refused():
    loop = Loop(False)
    with pytest.raises(TypeError, match="must be a learning rate scheduler, not str"):
        LoopGuard(None, loop.model, loop.optimizer, scheduler="linear")


class CallsSuper(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.SGD, CallsSuper])
def test_each_optimizer_step_counts_once_and_only_a_custom_optimizer_is_patched(kind):
    torch.optim.SGD([torch.zeros(1)])  # From now on, `SGD.step` runs the step hooks, also under `super()`.
    loop = Loop(optimizer=kind, data=kit.rows(12))
    with pytest.raises(TrainGuardError) as caught:
        for number, batch in enumerate(loop.watch(loop.loader), 1):
            assert ("step" in vars(loop.optimizer)) == (kind is CallsSuper)
            (loop.model(**batch).loss * (torch.nan if number == 3 else 1)).backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
    assert [(finding.rule, finding.step) for finding in caught.value.findings] == [("nonfinite-update", 3)]
    assert not loop.optimizer._optimizer_step_pre_hooks and "step" not in vars(loop.optimizer)
