import copy
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.overrides import _get_current_function_mode_stack
from torch.utils.data import DataLoader
from transformers import set_seed

from examples import accelerate_loop
from tests import kit
from trainguard import LoopGuard, TrainGuardError


@pytest.fixture(autouse=True)
def fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Loop:
    def __init__(self, guarded=True, net=None, data=None, collator=kit.collate, workers=0, **options):
        self.accelerator = Accelerator(cpu=True, **options)
        net = net or kit.model()
        set_seed(0)
        self.model, self.optimizer, self.loader, self.held_out = self.accelerator.prepare(
            net,
            torch.optim.AdamW(net.parameters()),
            DataLoader(data or kit.rows(), 4, shuffle=True, collate_fn=collator, num_workers=workers),
            DataLoader(kit.rows(6, seed=1), 4, collate_fn=kit.collate),
        )
        self.guard = LoopGuard(self.accelerator, self.model, self.optimizer, kit.tokenizer()) if guarded else None
        self.watch = self.guard.watch if guarded else iter

    def run(self, loss=lambda model, batch: model(**batch)["loss"], clip=True):
        losses = []
        for _ in range(2):
            self.model.train()
            for batch in self.watch(self.loader):
                with self.accelerator.accumulate(self.model):
                    self.accelerator.backward(loss(self.model, batch))
                    if clip and self.accelerator.sync_gradients:
                        self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
                    self.optimizer.step()
                    self.optimizer.zero_grad()
            self.model.eval()
            for batch in self.watch(self.held_out):
                with torch.no_grad():
                    losses.append(self.model(**batch)["loss"].item())
        return self.weights(), losses, kit.random_state()

    def weights(self):
        return [weight.tolist() for weight in self.model.parameters()]

    def stopped(self, **kwargs):
        with pytest.raises(TrainGuardError) as caught:
            self.run(**kwargs)
        (finding,) = caught.value.findings
        return finding


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 3}, {"workers": 1}])
def test_a_healthy_loop_is_unchanged(tmp_path, options):
    loop = Loop(project_dir=tmp_path, **options)
    assert loop.run() == Loop(False, **options).run()
    assert (loop.guard.report.findings, loop.guard.report.coverage.batches) == ([], 12)
    assert kit.saved_report(tmp_path)["verdict"] == "pass"
    assert "_call_impl" not in vars(loop.model)


def test_masking_in_the_loops_body_is_repaired():
    def masks(model, batch):
        labels = batch["input_ids"]
        labels[labels == kit.PAD] = -100
        return model(**batch, labels=labels).loss

    expected = Loop(False).run()
    loop = Loop(collator=kit.padded)
    assert loop.run(masks) == expected
    assert kit.only(loop.guard.report, "labels-alias-inputs").location.endswith(kit.line_of(masks, "= -100"))


def test_a_bad_id_an_illegal_view_and_a_wrong_shift():
    data = kit.rows()
    data[5]["input_ids"][0] = 999
    assert Loop(data=data).stopped().rows == (5,)
    assert Loop(net=kit.PlainLM(merge="view")).stopped().evidence["origin"]["operation"] == "split"

    def unshifted(model, batch):
        return torch.nn.functional.cross_entropy(model(batch["input_ids"]).logits.transpose(1, 2), batch["labels"])

    (loop := Loop()).run(unshifted)
    assert kit.loud(loop.guard.report) == ["label-shift"]


@pytest.mark.parametrize("clip", [False, True])
def test_a_nan_gradient_never_reaches_the_weights(clip):
    loop = Loop()
    before = loop.weights()
    loop.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    finding = loop.stopped(clip=clip)
    assert (finding.rule, finding.step) == ("nonfinite-update", 1)
    assert loop.weights() == before


def test_the_model_can_be_copied_inside_the_loop_and_a_break_leaves_nothing_behind():
    loop = Loop(net=kit.PlainLM())
    for batch in loop.watch(loop.loader):
        loop.accelerator.backward(loop.model(**batch)["loss"])
        copies = copy.deepcopy(loop.model), pickle.loads(pickle.dumps(loop.model))
        break
    torch.nn.init.zeros_(loop.model.head.weight)
    assert copies[0](**batch)["loss"] == copies[1](**batch)["loss"] != loop.model(**batch)["loss"]
    assert not _get_current_function_mode_stack()
    assert not any(module._forward_pre_hooks for module in loop.model.modules())


def test_the_example(caplog, capsys):
    accelerate_loop.main()
    assert "verdict pass" in capsys.readouterr().out
    assert "warning[labels-alias-inputs]" in caplog.text
