import copy

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

import trainguard
from tests import kit

NOTHING, MISSES = "nothing-trainable", "optimizer-misses-parameters"


def moved(built):
    """Train without the guard, and return the names of the parameters that changed."""
    before = copy.deepcopy(dict(built.model.named_parameters()))
    built.train()
    return {name for name, value in built.model.named_parameters() if not torch.equal(value, before[name])}


def lora(net, **settings):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(net, peft.LoraConfig(target_modules=["q_proj"], **settings))


def with_loss(change):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return change(model(**inputs, num_items_in_batch=num_items_in_batch).loss, self)

    return Custom


def given(folder, net, optimizer, **kwargs):
    return kit.trainer(folder, net, optimizers=(optimizer, None), **kwargs)


def test_a_frozen_model_under_checkpointing_finishes_without_learning(tmp_path):
    def build():
        net = kit.model().requires_grad_(False)
        net.enable_input_require_grads()
        return kit.trainer(tmp_path, net, args={"gradient_checkpointing": True})

    assert moved(build()) == set()
    finding = kit.stopped(build())
    assert (finding.rule, finding.step) == (NOTHING, 1)
    assert kit.loud(trainguard.check(build())) == [NOTHING]


@pytest.mark.quick
def test_an_adapter_in_inference_mode_is_named(tmp_path):
    finding = kit.stopped(kit.trainer(tmp_path, lora(kit.model(), inference_mode=True)))
    assert "'default' is in inference mode" in finding.message
    assert "is_trainable=True" in finding.fix


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_trainable_adapter_under_checkpointing_is_quiet(tmp_path, reentrant):
    def build():
        net = kit.model()
        net.enable_input_require_grads()
        args = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        return kit.trainer(tmp_path, lora(net), args=args)

    kit.quiet(kit.assert_unchanged(build), NOTHING)


@pytest.mark.parametrize("has_graph", [True, False])
def test_a_detached_loss(tmp_path, has_graph):
    def build():
        return kit.trainer(tmp_path, cls=with_loss(lambda loss, _: loss.detach().requires_grad_(has_graph)))

    if has_graph:
        assert moved(build()) == set()
    else:
        with pytest.raises(RuntimeError, match="does not require grad"):
            build().train()
    # Where the backward pass runs, the loss code may be updating the weights itself.
    live = kit.only(kit.train(build()), NOTHING) if has_graph else kit.stopped(build())
    for finding in live, kit.only(trainguard.check(build()), NOTHING):
        assert finding.severity == ("warning" if has_graph else "error")
        assert (finding.rule, finding.evidence["loss_requires_grad"]) == (NOTHING, has_graph)
        assert "test_trainable.py" in finding.location


def placeholder(loss, trainer):
    return loss if trainer.state.global_step else torch.tensor(0.0, requires_grad=True)


def from_a_hook(loss, trainer):
    detached = loss.detach().requires_grad_()
    detached.register_hook(lambda gradient: loss.backward(gradient))
    return detached


def filled_beforehand(loss, trainer):
    if loss.requires_grad:
        loss.backward()
    return loss.detach().requires_grad_()


@pytest.mark.parametrize(
    "change", [pytest.param(lambda loss, _: loss, marks=pytest.mark.quick), placeholder, from_a_hook, filled_beforehand]
)
def test_losses_that_do_train_are_quiet(tmp_path, change):
    def build():
        return kit.trainer(tmp_path, cls=with_loss(change))

    assert moved(build())
    for run in kit.train, trainguard.check:
        kit.quiet(run(build()), NOTHING)


def test_an_optimizer_built_before_the_adapter(tmp_path):
    def build():
        net = kit.model()
        optimizer = torch.optim.AdamW(net.parameters())
        return given(tmp_path, lora(net), optimizer)

    assert moved(build()) == set()
    for finding in kit.stopped(build()), kit.only(trainguard.check(build()), MISSES):
        assert (finding.rule, finding.severity, finding.evidence["missed"]) == (MISSES, "error", 4)


def test_an_optimizer_built_after_the_adapter_is_quiet(tmp_path):
    def build():
        net = lora(kit.model())
        return given(tmp_path, net, torch.optim.AdamW(net.parameters()))

    kit.quiet(kit.assert_unchanged(build), MISSES)


def test_an_optimizer_of_another_copy_of_the_model(tmp_path):
    finding = kit.stopped(given(tmp_path, kit.model(), torch.optim.AdamW(kit.model().parameters())))
    assert (finding.rule, finding.evidence["strays"]) == (MISSES, finding.evidence["trainable"])


@pytest.mark.quick
def test_a_head_replaced_after_the_optimizer(tmp_path):
    def build():
        net = kit.model()
        optimizer = torch.optim.AdamW(net.parameters())
        net.lm_head = nn.Linear(16, kit.VOCAB, bias=False)
        return given(tmp_path, net, optimizer)

    assert {"lm_head.weight", "model.norm.weight"} & moved(build()) == {"model.norm.weight"}
    finding = kit.only(kit.train(build()), MISSES)
    assert (finding.severity, finding.location) == ("warning", "lm_head.weight")


def test_a_layer_unfrozen_in_a_later_epoch(tmp_path):
    class Unfreeze(TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **kwargs):
            model.lm_head.requires_grad_(state.global_step > 0)

    def build():
        net = kit.model()
        net.lm_head.requires_grad_(False)
        return kit.trainer(tmp_path, net, callbacks=[Unfreeze()], args={"max_steps": 6})

    assert "lm_head.weight" not in moved(build())
    assert kit.only(kit.train(build()), MISSES).step == 5


def test_master_copies_are_skipped(tmp_path):
    class Masters(torch.optim.SGD):
        def __init__(self, parameters):
            self.pairs = [(p, nn.Parameter(p.detach().clone())) for p in parameters]
            super().__init__([master for _, master in self.pairs], lr=0.1)

        def step(self, closure=None):
            for live, master in self.pairs:
                master.grad = live.grad
            super().step()
            for live, master in self.pairs:
                live.data.copy_(master)

    net = kit.model()
    report = kit.train(given(tmp_path, net, Masters(net.parameters())))
    assert MISSES not in kit.loud(report)
    assert MISSES in [entry.rule for entry in report.skipped]


@pytest.mark.quick
def test_a_layer_that_steps_in_its_backward_hook_is_quiet(tmp_path):
    net = kit.model()
    own = torch.optim.SGD(net.lm_head.parameters(), lr=0.1)
    net.lm_head.weight.register_post_accumulate_grad_hook(lambda _: own.step())
    kit.quiet(kit.train(given(tmp_path, net, torch.optim.AdamW(net.model.parameters()))), MISSES)


def test_a_frozen_model_with_a_trained_tensor_beside_it_is_quiet(tmp_path):
    scale = nn.Parameter(torch.ones(()))
    net, cls = kit.model().requires_grad_(False), with_loss(lambda loss, _: loss * scale)
    report = kit.train(given(tmp_path, net, torch.optim.AdamW([scale]), cls=cls))
    kit.quiet(report, NOTHING)
    kit.quiet(report, MISSES)
    assert scale != 1


def test_a_frozen_custom_model_is_an_error_if_its_backward_pass_fails(tmp_path):
    def build():
        return kit.trainer(tmp_path, kit.PlainLM().requires_grad_(False))

    assert kit.stopped(build()).rule == NOTHING
    assert kit.only(trainguard.check(build()), NOTHING).severity == "error"


def test_a_model_that_unfreezes_itself_is_not_stopped(tmp_path):
    class Unfreezes(kit.PlainLM):
        def train(self, mode=True):
            self.requires_grad_(mode)
            return super().train(mode)

    def build():
        net = Unfreezes().requires_grad_(False)
        return given(tmp_path, net, torch.optim.SGD(net.parameters(), 0.1))

    assert moved(build())
    assert kit.train(build()).verdict == trainguard.check(build()).verdict == "pass"
