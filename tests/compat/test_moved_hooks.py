"""Real runs and checks on a library in which something has been renamed."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.nn.utils import clip_grad
from torch.utils.data import DataLoader
from transformers.trainer_callback import CallbackHandler

import trainguard
from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import trl
from tests.compat.renaming import rename, rename_on_disk
from trainguard.compat import hook_lookup

SHORT = {"max_steps": 3}


@pytest.fixture(autouse=True)
def _code_is_read_again():
    yield
    hook_lookup._names_in.cache_clear()


def assert_incomplete(report, rule, name):
    assert report.verdict == "incomplete" and kit.loud(report) == []
    assert any(entry.rule == rule and name in entry.reason for entry in report.skipped), report.skipped
    assert rule not in report.checked and rule not in [entry.rule for entry in report.not_applicable]


def constant_reward(folder):
    return runs.grpo(folder, [runs.zero])


def cut_completions(folder):
    return runs.grpo(folder, mask_truncated_completions=True, max_completion_length=1)


@pytest.mark.parametrize(
    ("build", "rule", "name"),
    [
        (constant_reward, "reward-constant", "_calculate_rewards"),
        (constant_reward, "reward-constant", "_generate_and_score_completions"),
        (cut_completions, "completions-truncated", "completions/clipped_ratio"),
    ],
)
def test_a_rename_in_trl_turns_a_warning_into_incomplete(tmp_path, monkeypatch, build, rule, name):
    before = build(tmp_path)
    assert rule in kit.loud(kit.train(before))
    expected = kit.outcome(before)
    rename(monkeypatch, trl.GRPOTrainer, name, "moved")
    after = build(tmp_path)
    assert_incomplete(kit.train(after), rule, name)
    assert kit.outcome(after) == expected


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("_calculate_rewards", "reward-function-fails"),
        ("_generate_and_score_completions", "reward-function-fails"),
        ("_generate", "token-id-out-of-range"),
        ("_get_per_token_logps_and_entropies", "token-id-out-of-range"),
        ("completions/clipped_ratio", "completions-truncated"),
    ],
)
def test_a_rename_in_trl_makes_a_check_incomplete(tmp_path, monkeypatch, name, rule):
    monkeypatch.delenv("TRAINGUARD_RERAISE")
    rename(monkeypatch, trl.GRPOTrainer, name, "moved")
    rename_on_disk(monkeypatch, [trl.GRPOTrainer.__module__], name, "moved")
    hook_lookup._names_in.cache_clear()
    assert_incomplete(trainguard.check(runs.grpo(tmp_path)), rule, name)


def test_a_method_that_is_left_as_an_alias_and_no_longer_called_is_missing(tmp_path, monkeypatch):
    rename(monkeypatch, trl.GRPOTrainer, "_calculate_rewards", "moved")
    monkeypatch.setattr(trl.GRPOTrainer, "_calculate_rewards", trl.GRPOTrainer.moved, raising=False)
    assert_incomplete(kit.train(constant_reward(tmp_path)), "reward-constant", "_calculate_rewards")


@pytest.mark.parametrize(
    ("method", "key"),
    [("DPO", "logps/chosen"), pytest.param("KTO", "rewards/chosen", marks=runs.needs_trl_1), ("GRPO", "kl")],
)
def test_a_log_key_that_is_absent_skips_the_reference_rules(tmp_path, monkeypatch, method, key):
    rename(monkeypatch, getattr(trl, f"{method}Trainer"), key, "moved")
    if method == "GRPO":
        built = runs.grpo(tmp_path, net=runs.saved_policy(), beta=0.1, **SHORT)
    else:
        built = runs.dpo(tmp_path, runs.thumbs() if method == "KTO" else None, method=method, **SHORT)
    assert_incomplete(kit.train(built), "reference-mismatch", key)


def test_a_reward_function_that_logs_is_no_missing_key(tmp_path):
    def logging_reward(completion_ids, **_):
        built.log({"own": 1.0})
        return runs.varied(completion_ids)

    built = runs.grpo(tmp_path, [logging_reward], **SHORT)
    report = kit.train(built)
    assert report.verdict == "pass" and "completions-truncated" in report.checked


def test_a_custom_loss_need_not_log(tmp_path):
    class Own(trl.DPOTrainer):
        def compute_loss(self, model, inputs, **_):
            return sum(parameter.square().sum() for parameter in model.parameters())

    built = runs.dpo(tmp_path, **SHORT)
    built.__class__ = Own
    report = kit.train(built)
    assert report.verdict == "pass"
    assert any(entry.rule == "chosen-likelihood-falls" and "does not log" in entry.reason for entry in report.skipped)


def test_a_rename_in_trl_leaves_other_runs_alone_and_its_rules_can_be_ignored(tmp_path, monkeypatch):
    rename(monkeypatch, trl.GRPOTrainer, "_calculate_rewards", "moved")
    assert kit.train(kit.trainer(tmp_path)).verdict == "pass"
    assert kit.train(runs.grpo(tmp_path, **SHORT), ignore=["rewards"]).verdict == "pass"


TRAINER = transformers.Trainer
OF_A_TRAINERS_RUN = {
    "_inner_training_loop": ("all", TRAINER),
    "get_batch_samples": ("all", TRAINER),
    "training_step": ("all", TRAINER),
    "evaluation_loop": ("token-id-out-of-range", TRAINER),
    "prediction_step": ("token-id-out-of-range", TRAINER),
    "_maybe_log_save_evaluate": ("eval-would-fail", TRAINER),
    "on_train_begin": ("all", CallbackHandler, TRAINER),
    "on_pre_optimizer_step": ("nonfinite-update", CallbackHandler, TRAINER),
    "on_train_end": ("all", CallbackHandler, TRAINER),
    "_get_iterator": ("collator-mutates-data", DataLoader),
    "_clip_grads_with_norm_": ("nonfinite-update", clip_grad),
}


@pytest.mark.parametrize("name", OF_A_TRAINERS_RUN)
def test_a_run_is_unchanged_and_incomplete_without_a_hook(tmp_path, monkeypatch, name):
    def build():
        return kit.trainer(tmp_path, eval_dataset=kit.rows(4, seed=1), args={"eval_strategy": "steps", "eval_steps": 2})

    monkeypatch.delenv("TRAINGUARD_RERAISE")
    rule, owner, *callers = OF_A_TRAINERS_RUN[name]
    if owner is CallbackHandler:
        callers += [transformers.TrainerCallback, transformers.DefaultFlowCallback]
    rename(monkeypatch, owner, name, "moved", *callers)
    plain = build()
    plain.train()
    expected, guarded = kit.outcome(plain), build()
    assert_incomplete(kit.train(guarded), rule, name)
    assert kit.outcome(guarded) == expected


def test_a_rule_with_a_missing_attribute_warns_instead_of_stopping_the_run(tmp_path, monkeypatch):
    def build():
        built = kit.trainer(tmp_path)
        built.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
        return built

    assert kit.stopped(build()).rule == "nonfinite-update"
    rename_on_disk(monkeypatch, ["torch.optim.optimizer"], "_optimizer_step_pre_hooks", "moved")
    hook_lookup._names_in.cache_clear()
    report = kit.train(build())
    assert report.verdict == "incomplete"
    assert {finding.severity for finding in report.findings if finding.rule == "nonfinite-update"} == {"warning"}


def own_loop(wrap=lambda optimizer: optimizer, accelerator=None):
    model = kit.model().train()
    optimizer = wrap(torch.optim.AdamW(model.parameters()))
    guard = trainguard.LoopGuard(accelerator, model, optimizer)
    for batch in guard.watch(DataLoader(kit.rows(), 4, collate_fn=kit.collate)):
        model(**batch).loss.backward() if accelerator is None else accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return guard.report


def test_a_loop_needs_its_own_hooks_and_none_of_a_trainers(monkeypatch):
    rename(monkeypatch, TRAINER, "training_step", "moved")
    assert own_loop().verdict == own_loop(accelerator=Accelerator(cpu=True)).verdict == "pass"
    rename(monkeypatch, DataLoader, "_get_iterator", "moved")
    assert_incomplete(own_loop(), "collator-mutates-data", "_get_iterator")


def test_an_object_that_cannot_be_patched_makes_only_its_own_run_incomplete():
    class Slotted:
        __slots__ = ("param_groups", "state", "step", "zero_grad")

        def __init__(self, optimizer):
            for name in self.__slots__:
                setattr(self, name, getattr(optimizer, name))

    assert_incomplete(own_loop(Slotted), "nonfinite-update", "this Slotted has no step")
    assert own_loop().verdict == "pass"
