"""The GPU path. These tests need neither the hub, nor datasets, nor TRL: `make test-gpu`."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as hf

from tests import kit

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


def on_two_devices(job, folder, **environment):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command += ["-m", "tests.gpu.test_cuda", job.__name__, folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)


def bad_row(folder):
    rank = on_gpu(folder, data=kit.bad_rows())
    assert torch.distributed.get_backend() == "nccl"
    kit.train(rank)


def healthy(folder):
    kit.assert_unchanged(lambda: on_gpu(folder))


def cut_among_ranks(folder, **sizes):
    """The first rank's half of each row is all prompt."""
    from accelerate import ParallelismConfig

    def collate(rows):
        ids = kit.padded(rows)["input_ids"]
        labels = ids.masked_fill(torch.arange(32) < 20, -100)
        return {"input_ids": ids, "labels": labels, "position_ids": torch.arange(32).repeat(len(ids), 1)}

    net = kit.model(hidden_size=64, attention_dropout=0.0, use_cache=False, attn_implementation="sdpa")
    args = {"bf16": True, "max_steps": 20, "parallelism_config": ParallelismConfig(**sizes)}
    if "cp_size" in sizes:
        args |= {"fsdp": True, "fsdp_config": {"version": 2}}
    else:
        automatic = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}}
        args["deepspeed"] = {**automatic, "zero_optimization": {"stage": 2}}
    report = kit.train(on_gpu(folder, net, kit.rows(96, 32, 32), collate, **args))
    assert (report.verdict, kit.loud(report)) == ("pass", [])


def context_parallel(folder):
    cut_among_ranks(folder, cp_size=2)


def sequence_parallel(folder):
    cut_among_ranks(folder, sp_size=2, sp_backend="deepspeed")


@kit.needs_transformers_5
@pytest.mark.parametrize("job", [context_parallel, sequence_parallel])
def test_rows_that_are_cut_among_devices(tmp_path, job):
    if job is sequence_parallel:
        pytest.importorskip("deepspeed")
    result = on_two_devices(job, tmp_path)
    assert result.returncode == 0, result.stderr


def test_nccl_without_the_gloo_side_group(tmp_path):
    result = on_two_devices(healthy, tmp_path, GLOO_SOCKET_IFNAME="absent0")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("goes on without its gloo side group") == 1


def test_nccl_beside_the_gloo_side_group(tmp_path):
    result = on_two_devices(bad_row, tmp_path)
    assert result.returncode != 0
    assert result.stderr.count("error[token-id-out-of-range]") == 1, result.stderr
    assert kit.saved_report(tmp_path)["findings"][0]["rows"] == [11]


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
