"""Runs on two devices that each need a launch of their own."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import emulated_cuda, kit
from tests.gpu import kit as gpu

has_one_gpu = not emulated_cuda.is_installed() and torch.cuda.device_count() == 1
pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(has_one_gpu, reason="needs two GPUs")]


def on_two_devices(job, folder):
    gpu.saved(folder)
    return gpu.launch("-m", "tests.gpu.test_launches", job.__name__, folder)


def trainer(folder, **options):
    return gpu.trainer(folder, gpu.loaded(folder, device_map=None), **options)


def bad_row(folder):
    rank = trainer(folder, data=kit.bad_rows())
    assert torch.distributed.get_backend() == "nccl"
    kit.train(rank)


def without_an_interface(folder):
    """The run's own group is formed first, as the emulated one needs the interface too."""
    kit.arguments(folder, use_cpu=False)
    torch.distributed.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "absent0")
        kit.assert_unchanged(lambda: trainer(folder))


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
        args["deepspeed"] = {**automatic, "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096}}
    report = kit.train(gpu.trainer(folder, net, kit.rows(96, 32, 32), collate, args=args))
    assert (report.verdict, kit.loud(report)) == ("pass", [])


def context_parallel(folder):
    cut_among_ranks(folder, cp_size=2)


def sequence_parallel(folder):
    from accelerate.utils import DeepSpeedSequenceParallelConfig

    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    cut_among_ranks(folder, sp_size=2, sp_backend="deepspeed", sp_handler=handler)


@kit.needs_transformers_5
@pytest.mark.skipif(emulated_cuda.is_installed(), reason="ring attention needs a GPU's attention kernels")
def test_context_parallelism(tmp_path):
    result = on_two_devices(context_parallel, tmp_path)
    assert result.returncode == 0, result.stdout


@kit.needs_transformers_5
@pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed")
def test_sequence_parallelism(tmp_path):
    result = on_two_devices(sequence_parallel, tmp_path)
    assert result.returncode == 0, result.stdout


def test_nccl_without_the_gloo_side_group(tmp_path):
    result = on_two_devices(without_an_interface, tmp_path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("could not create its gloo side group") == 1


def test_nccl_beside_the_gloo_side_group(tmp_path):
    result = on_two_devices(bad_row, tmp_path)
    assert result.returncode != 0
    assert result.stdout.count("error[token-id-out-of-range]") == 1, result.stdout
    assert kit.saved_report(tmp_path / "run")["findings"][0]["rows"] == [11]


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
