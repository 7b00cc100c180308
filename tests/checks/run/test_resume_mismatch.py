import peft
import pytest
import torch

import trainguard
from tests import kit
from trainguard.compat.transformers_.resuming import RESTORES_BATCH_SIZE

RULE = "resume-mismatch"


def save(folder, net=None, **args):
    built = kit.trainer(folder, net, args={"save_strategy": "steps", "save_steps": 2, "max_steps": 2} | args)
    built.train()
    return built


def resume(folder, net=None, **args):
    """The trainer and the rule's findings, on which preflight must agree."""
    checkpoint = str(folder / "checkpoint-2")
    built = kit.trainer(folder, net, args={"resume_from_checkpoint": checkpoint} | args)
    foreseen = [finding.message for finding in trainguard.check(built).findings if finding.rule == RULE]
    callback = kit.guard(built)
    built.train(checkpoint)
    findings = [finding for finding in callback.report.findings if finding.rule == RULE]
    assert [finding.message for finding in findings] == foreseen
    assert RULE in callback.report.checked
    return built, findings


@pytest.mark.quick
def test_a_checkpoint_without_the_optimizer(tmp_path):
    save(tmp_path, save_only_model=True)
    built, (finding,) = resume(tmp_path)
    assert finding.location == "optimizer"
    assert (built.state.global_step, built.lr_scheduler.last_epoch) == (4, 2)


def test_a_different_effective_batch_size(tmp_path):
    save(tmp_path)
    built, (finding,) = resume(tmp_path, gradient_accumulation_steps=2)
    assert (finding.evidence["saved_rows"], finding.evidence["rows"]) == (4, 8)
    assert built.state.epoch == 2  # 24 of these 32 rows were trained on.


def test_a_smaller_batch_with_accumulation_is_reported_only_if_the_rows_change(tmp_path):
    save(tmp_path)
    built, findings = resume(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert bool(findings) == (built.state.epoch != 1) == RESTORES_BATCH_SIZE


def test_a_layer_that_the_checkpoint_lacks(tmp_path):
    save(tmp_path, kit.model(num_hidden_layers=1), save_only_model=True)
    _, (_, finding) = resume(tmp_path)
    assert all(name.startswith("model.layers.1.") for name in finding.evidence["unloaded"])


def test_tensors_that_saving_renamed_are_named_exactly_when_they_are_not_loaded(tmp_path):
    def experts():
        return kit.model("mixtral", num_key_value_heads=2, num_local_experts=2)

    saved = save(tmp_path, experts()).model
    built, findings = resume(tmp_path, experts(), max_steps=2)
    lost = [name for name, value in built.model.named_parameters() if not torch.equal(value, saved.get_parameter(name))]
    assert [name for finding in findings for name in finding.evidence["unloaded"]] == lost
    assert resume(tmp_path, type(saved).from_pretrained(tmp_path / "checkpoint-2"))[1] == []


@pytest.mark.parametrize(
    ("make", "args"),
    [
        (lambda: kit.model("gpt2"), {"max_steps": 5}),
        (lambda: peft.get_peft_model(kit.model(), peft.LoraConfig(modules_to_save=["lm_head"])), {}),
        pytest.param(kit.model, {"per_device_train_batch_size": 2, "ignore_data_skip": True}, marks=pytest.mark.quick),
    ],
)
def test_a_true_continuation(tmp_path, make, args):
    save(tmp_path, make())
    ignored = ["per_device_train_batch_size"] if RESTORES_BATCH_SIZE and "per_device_train_batch_size" in args else []
    assert [finding.evidence["key"] for finding in resume(tmp_path, make(), **args)[1]] == ignored
