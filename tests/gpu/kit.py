"""Tiny models that are loaded as users load theirs, and Trainers that train them on a CUDA device."""

import subprocess
import sys

import torch
import transformers as hf

from tests import kit
from tests.distributed.launch import free_port, run_launcher

WIDE = {"hidden_size": 64, "intermediate_size": 128}
# The saved weights are random, and pass for pretrained ones.
UNTRAINED = {"ignore": ["first-loss-at-chance"]}

# Options of `accelerate launch`. Make the `TrainingArguments` before the model, or it is not sharded as it loads.
DDP = ("--multi_gpu",)
FSDP2 = ("--use_fsdp", "--fsdp_version=2", "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP")
FSDP2 += ("--fsdp_reshard_after_forward=true", "--fsdp_cpu_ram_efficient_loading=true")
ZERO2 = ("--use_deepspeed", "--zero_stage=2")
ZERO3 = ("--use_deepspeed", "--zero_stage=3", "--zero3_init_flag=true", "--zero3_save_16bit_model=true")


def saved(folder, kind="llama", auto=hf.AutoModelForCausalLM, **config):
    """The folder of a tiny checkpoint, with its tokenizer."""
    path = folder / "base"
    if not path.exists():
        kit.model(kind, auto, **(WIDE if kind == "llama" else {}) | config).save_pretrained(path)
        kit.tokenizer().save_pretrained(path)
    return path


def loaded(folder, kind="llama", auto=hf.AutoModelForCausalLM, config=None, **options):
    """With `device_map`, Transformers puts its hub kernels into the model."""
    model = auto.from_pretrained(saved(folder, kind, auto, **config or {}), **{"device_map": "auto"} | options)
    torch.manual_seed(0)
    return model


def trainer(folder, net=None, data=None, collator=kit.collate, *, args=None, **options):
    """Like `kit.trainer`. Its output folder is `folder / "run"`."""
    net = loaded(folder) if net is None else net
    return kit.trainer(folder / "run", net, data, collator, args={"use_cpu": False} | (args or {}), **options)


def launch(*program, ranks=2, options=DDP, timeout=300):
    """Runs `SCRIPT ARGS` or `-m MODULE ARGS` under `accelerate launch`, with one device a rank."""
    command = ["accelerate.commands.launch", *options, "--num_processes", ranks, "--main_process_port", free_port()]
    return run_launcher([*command, "-m", "tests.emulated_cuda", *program], timeout)


def in_fresh_process(*program, **options):
    """Runs `SCRIPT ARGS` or `-m MODULE ARGS` on the device, for what changes a process for good."""
    command = [sys.executable, "-m", "tests.emulated_cuda", *map(str, program)]
    return subprocess.run(command, capture_output=True, text=True, **{"timeout": 300} | options)
