"""The GPU path. These tests need neither the hub, nor datasets, nor TRL: `make test-gpu`."""

import warnings

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.verification.runs import clean

pytestmark = pytest.mark.gpu


def on_gpu(folder, net=None, data=None, collator=kit.collate, **args):
    return kit.trainer(
        folder, net or kit.model(attn_implementation="eager"), data, collator, args={"use_cpu": False, **args}
    )


def assert_context_is_usable():
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.parametrize(
    "args", [{}, {"fp16": True}, {"bf16": True}, {"dataloader_pin_memory": True, "dataloader_num_workers": 1}]
)
def test_a_healthy_run_is_unchanged(tmp_path, deterministic, args):
    kit.assert_unchanged(lambda: on_gpu(tmp_path, **args))


@pytest.mark.parametrize("pinned", [False, True])
def test_a_bad_id_never_reaches_a_kernel(tmp_path, pinned):
    assert kit.stopped(on_gpu(tmp_path, data=kit.bad_rows(), dataloader_pin_memory=pinned)).rows == (11,)
    assert_context_is_usable()


def test_a_batch_that_is_collated_on_the_device(tmp_path):
    def aliasing(rows):
        batch = {key: value.cuda() for key, value in kit.padded(rows).items()}
        return {**batch, "labels": batch["input_ids"].masked_fill_(batch["input_ids"] == kit.PAD, -100)}

    assert kit.loud(kit.train(on_gpu(tmp_path, collator=aliasing))) == ["labels-alias-inputs"]
    assert kit.stopped(on_gpu(tmp_path, data=kit.bad_rows(), collator=aliasing)).rows == (11,)
    assert_context_is_usable()


def test_a_step_that_the_scaler_skips_is_no_fault_and_one_in_bf16_is(tmp_path):
    def overflowing(**args):
        built = on_gpu(tmp_path, **args)
        built.model.lm_head.weight.register_hook(
            lambda grad: grad * torch.inf if built.state.global_step == 1 else grad
        )
        return built

    assert kit.loud(kit.train(overflowing(fp16=True))) == []
    assert kit.stopped(overflowing(bf16=True)).rule == "nonfinite-update"


def test_the_guard_waits_for_the_device_at_most_once_a_step(tmp_path):
    def waits(guarded):
        class Counts(hf.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                torch.cuda.set_sync_debug_mode("warn" if 20 <= state.global_step < 30 else "default")

        built = on_gpu(tmp_path, data=kit.rows(160, 8, 8), max_steps=32, logging_strategy="no")
        built.add_callback(Counts())
        with warnings.catch_warnings(record=True, action="always") as caught:
            kit.train(built) if guarded else built.train()
        return sum("synchroniz" in str(warning.message) for warning in caught)

    unguarded = waits(False)
    assert 0 < unguarded <= waits(True) <= unguarded + 10


def test_the_device_may_be_the_default_one(tmp_path, deterministic):
    def train(built):
        with torch.device("cuda"):
            return kit.train(built)

    args = {"train_sampling_strategy": "sequential", "eval_strategy": "steps", "eval_steps": 4}
    args |= {"save_strategy": "steps", "save_steps": 4, "use_cpu": False}
    parts = {"eval_dataset": kit.rows(4, seed=3), "processing_class": kit.tokenizer(), "args": args}
    usual, report = (how(kit.trainer(tmp_path, **parts)) for how in (kit.train, train))
    assert (report.verdict, kit.loud(report), report.skipped) == ("pass", [], usual.skipped)
    clean(tmp_path / "checkpoint-4")
    with torch.device("cuda"):
        assert trainguard.check(kit.trainer(tmp_path, **parts)).verdict == "pass"
