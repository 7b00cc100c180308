"""The reference model of preference and reinforcement runs, and the likelihood of the chosen answers."""

import pytest
import torch
import transformers

from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import dpo, grpo, policy, warning

RULE = "reference-mismatch"


def tuned(net):
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return net


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@kit.both_ways
@pytest.mark.parametrize("method", ["DPO", "KTO", "GRPO"])
@pytest.mark.parametrize("changed", [True, False])
def test_a_policy_that_was_changed_after_loading(tmp_path, mode, method, changed):
    net = (tuned if changed else lambda same: same)(loaded(runs.saved_policy()))
    if method == "GRPO":
        built = grpo(tmp_path, net=net, beta=0.04, max_steps=1)
    else:
        data, parts = runs.thumbs() if method == "KTO" else None, {"ref_model": loaded(runs.saved_policy())}
        built = dpo(tmp_path, data, net, method, parts, max_steps=1)
    report = kit.judged(built, mode)
    if changed:
        assert "weights differ" in warning(report, RULE).message
    else:
        kit.quiet(report, RULE)


def test_a_reference_under_another_name_is_a_note(tmp_path):
    tuned(policy()).save_pretrained(tmp_path / "teacher")
    report = kit.train(
        dpo(tmp_path, net=loaded(runs.saved_policy()), parts={"ref_model": loaded(tmp_path / "teacher")})
    )
    assert kit.loud(report) == [] and "teacher" in kit.only(report, RULE).message


@pytest.mark.parametrize("noise", ["dropout", "bfloat16"])
def test_noise_is_quiet(tmp_path, noise):
    shape = {"initializer_range": 0.3, "attention_dropout": 0.5 if noise == "dropout" else 0.0}
    reference = policy(**shape).to(torch.bfloat16 if noise == "bfloat16" else torch.float32)
    kit.quiet(kit.train(dpo(tmp_path, net=policy(**shape), parts={"ref_model": reference}, max_steps=1)), RULE)


def test_a_resumed_run_is_quiet(tmp_path):
    dpo(tmp_path, max_steps=2, save_strategy="steps", save_steps=2).train()
    guard = kit.guard(built := dpo(tmp_path, max_steps=3))
    built.train(resume_from_checkpoint=True)
    assert RULE in {entry.rule for entry in guard.report.not_applicable} and guard.report.coverage.batches


@pytest.mark.quick
@pytest.mark.parametrize("is_new", [True, False])
def test_an_adapter_that_is_switched_off_for_the_reference(tmp_path, is_new):
    config = pytest.importorskip("peft").LoraConfig(lora_dropout=0.1, lora_alpha=64, init_lora_weights=is_new)
    built = dpo(tmp_path, net=policy(initializer_range=0.3), parts={"peft_config": config}, max_steps=1)
    report = kit.train(built)
    if is_new:
        kit.quiet(report, RULE)
    else:
        assert "Merge the adapter" in warning(report, RULE).fix


@kit.both_ways
def test_a_policy_that_is_its_own_reference(tmp_path, mode):
    built = dpo(tmp_path, max_steps=1)
    built.ref_model = built.model
    assert "moves with it" in warning(kit.judged(built, mode), RULE).message


@pytest.mark.parametrize(
    ("rate", "losses", "falls"), [(0.05, "sigmoid", True), (1e-3, "sigmoid", False), (0.01, ["sigmoid", "sft"], False)]
)
def test_the_chosen_answers_fall_with_the_rejected(tmp_path, rate, losses, falls):
    data = [row | {"rejected": row["chosen"].replace(" </s>", " w9 </s>")} for row in runs.pairs()]
    report = kit.train(dpo(tmp_path, data, learning_rate=rate, loss_type=losses, max_steps=32))
    if falls:
        finding = kit.only(report, "chosen-likelihood-falls")
        assert finding.evidence["policy"] < finding.evidence["reference"] - 8 and "0.05 is too high" in finding.message
    else:
        kit.quiet(report, "chosen-likelihood-falls")


@runs.needs_trl_1
def test_pairs_whose_answers_are_all_masked(tmp_path):
    built = dpo(tmp_path, max_steps=2)
    collate = built.data_collator
    built.data_collator = lambda rows: (batch := collate(rows)) | {"completion_mask": 0 * batch["completion_mask"]}
    assert "nothing-supervised" in kit.loud(kit.train(built))


def test_a_second_call_of_train_is_not_a_new_run(tmp_path):
    guard = kit.guard(built := dpo(tmp_path, max_steps=2))
    built.train()
    kit.quiet(guard.report, RULE)
    built.train()
    kit.quiet(guard.report, RULE)


@pytest.mark.quick
@pytest.mark.parametrize("is_broken", [True, False])
def test_a_policy_that_breaks_after_one_step(tmp_path, is_broken):
    rule = "chosen-likelihood-falls"
    built = dpo(tmp_path, max_steps=4)
    built.add_callback(kit.AfterFirstStep(lambda: built.model.lm_head.weight.data.mul_(100 if is_broken else 1)))
    report = kit.train(built, select=[rule])
    if is_broken:
        assert "far less likely" in warning(report, rule).message
    else:
        kit.quiet(report, rule)


def test_a_fall_from_near_certainty(tmp_path):
    """The reference's log probability ends as less than a fiftieth of the policy's."""
    data = [row | {"chosen": " w9 w9 </s>", "rejected": " w9 w9 w9 </s>"} for row in runs.pairs()]
    (fitting := dpo(tmp_path, data, loss_type="sft", learning_rate=0.05, max_steps=40)).train()
    fitting.model.save_pretrained(tmp_path / "fitted")
    built = dpo(tmp_path, data, loaded(tmp_path / "fitted"), parts={}, max_steps=9)
    built.add_callback(kit.AfterFirstStep(lambda: built.model.lm_head.weight.data.neg_()))
    assert kit.only(kit.train(built), "chosen-likelihood-falls").step == 8
