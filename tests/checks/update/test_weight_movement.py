import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, Trainer

from tests import kit

NOT_UPDATING, LOST = "weights-not-updating", "low-precision-updates-lost"
LONG = {"max_steps": 17}


def finding_of(built):
    return kit.only(kit.train(built), NOT_UPDATING)


def moved_share(built):
    before = [parameter.detach().clone() for parameter in built.model.parameters()]
    built.train()
    moved = sum((old != new).sum().item() for old, new in zip(before, built.model.parameters(), strict=True))
    return moved / sum(old.numel() for old in before)


def test_layers_behind_a_detach(tmp_path):
    def build():
        net = kit.model()
        net.model.norm.register_forward_pre_hook(lambda _, args: (args[0].detach(),))
        return kit.trainer(tmp_path, net, args=LONG)

    assert moved_share(build()) < 0.2
    finding = finding_of(build())
    assert (finding.severity, finding.step, finding.location) == ("warning", 16, "model.embed_tokens.weight")

    fixed = build()
    for part in (fixed.model.model.embed_tokens, fixed.model.model.layers):
        part.requires_grad_(False)
    report = kit.train(fixed)
    assert (report.findings, NOT_UPDATING in report.checked) == ([], True)


@pytest.mark.quick
def test_gradients_that_are_all_zero(tmp_path):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs) * 0

    assert moved_share(kit.trainer(tmp_path, cls=Weighted)) == 0
    assert "exactly zero" in finding_of(kit.trainer(tmp_path, cls=Weighted, args=LONG)).message


def test_steps_too_small_to_move_float32(tmp_path):
    args = {**LONG, "optim": "sgd", "learning_rate": 1e-12}
    assert moved_share(kit.trainer(tmp_path, args=args)) < 0.05
    assert "stay the same" in finding_of(kit.trainer(tmp_path, args=args)).message


@pytest.mark.quick
def test_an_unused_tower_is_a_note(tmp_path):
    net = kit.model()
    net.tower = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    assert finding_of(kit.trainer(tmp_path, net, args=LONG)).severity == "note"


def test_an_unused_pooler_is_a_note(tmp_path):
    class ByFirstToken(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model.classifier(model.bert(**inputs)[0][:, 0]), labels)

    def collate(features):
        return {**kit.padded(features), "labels": torch.arange(len(features)) % 2}

    net = kit.model("bert", AutoModelForSequenceClassification)
    finding = finding_of(kit.trainer(tmp_path, net, collator=collate, cls=ByFirstToken, args=LONG))
    assert (finding.severity, finding.location) == ("note", "bert.pooler.dense.weight")


def lora(dtype=torch.float32):
    return peft.get_peft_model(kit.model().to(dtype), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("net", "args"),
    [
        (lora, {"warmup_steps": 4}),
        (lambda: lora(torch.bfloat16), {"learning_rate": 1e-5}),
        (lambda: kit.model("mixtral", num_key_value_heads=2, num_local_experts=16), {}),
        (lambda: kit.model().bfloat16(), {"warmup_steps": 6, "lr_scheduler_type": "constant_with_warmup"}),
        (kit.model, {"learning_rate": 1e-5, "bf16": True}),
    ],
    ids=["lora", "float32 adapters", "experts", "bf16 at a high rate", "mixed precision"],
)
def test_healthy_runs_are_quiet_and_unchanged(tmp_path, net, args):
    report = kit.assert_unchanged(lambda: kit.trainer(tmp_path, net(), args=LONG | args))
    kit.quiet(report, NOT_UPDATING)
    assert LOST in {*report.checked, *(entry.rule for entry in report.not_applicable)}


@pytest.mark.quick
@pytest.mark.parametrize("rate", [1e-5, 1e-2])
def test_rounding_is_sampled_with_only_this_rule(tmp_path, rate):
    args = {"max_steps": 9, "learning_rate": rate, "lr_scheduler_type": "constant"}
    report = kit.train(kit.trainer(tmp_path, kit.model().bfloat16(), args=args), select=[LOST])
    assert (kit.loud(report), report.checked) == ([LOST] * (rate == 1e-5), [LOST])


def test_pure_bfloat16_loses_small_updates(tmp_path):
    def build(dtype):
        return kit.trainer(tmp_path, kit.model().to(dtype), args={**LONG, "learning_rate": 1e-5})

    assert moved_share(build(torch.bfloat16)) < 0.3 < 0.9 < moved_share(build(torch.float32))
    report = kit.train(build(torch.bfloat16))
    assert kit.loud(report) == [LOST]
    assert kit.only(report, LOST).evidence["lost"] > 0.8


def test_an_optimizer_with_stochastic_rounding_is_skipped(tmp_path):
    class Stochastic(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for parameter in group["params"]:
                    bits = (parameter.float() - group["lr"] * parameter.grad.float()).view(torch.int32)
                    parameter.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(torch.float32))

    net = kit.model().bfloat16()
    report = kit.train(kit.trainer(tmp_path, net, args=LONG, optimizers=(Stochastic(net.parameters(), 1e-5), None)))
    assert kit.loud(report) == []
    assert LOST in [entry.rule for entry in report.skipped]
