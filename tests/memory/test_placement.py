"""Where a job's memory really is: on several GPUs, paged, or offloaded. `nvidia-smi` is a script here."""

import json
import os
import re

import pytest

from tests.checks.rewards.runs import needs_trl_1
from tests.memory.jobs import GIB, PARAMETERS, RULE, finding_of, memory
from trainguard.memory import gpus

pytestmark = pytest.mark.usefixtures("configs_in_this_process")
slow = pytest.mark.slow

SHORT = {"per_device_train_batch_size": 1, "max_length": 32}
LAYERS_ON_CPU = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers": "cpu", "model.norm": 0, "lm_head": 0}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(*sizes, visible=None):
        lines = "".join(f"echo {size * 1024}; " for size in sizes)
        (program := tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\ncase "$*" in *--id=GPU-a*) echo 40960;; *--id=*) exit 6;; *) {lines}true;; esac\n'
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return install


def severity(report):
    assert RULE in report["checked"], report["skipped"]
    return (finding_of(report) or {}).get("severity")


def loading(**options):
    return {"model_init_kwargs": options}


@pytest.mark.parametrize(
    ("visible", "given", "sizes"),
    [
        (None, None, [24, 80, 16]),
        ("2, 0", None, [16, 24]),
        ("1,-1,0", None, [80]),
        ("0,7,1", None, [24]),
        ("GPU-a,1", None, [40, 80]),
        ("", None, []),
        (None, 10, [10, 10, 10]),
        ("0,1,2,3", 10, [10] * 4),
    ],
)
def test_the_visible_gpus(machine, visible, given, sizes):
    machine(24, 80, 16, visible=visible)
    assert gpus.visible(gpus.of_this_machine(), given)[0] == [size * GIB for size in sizes]


def case(name, *values, marks=slow):
    return pytest.param(*values, id=name, marks=marks)


# The weights, gradients and optimizer state of this job take 14.3 GiB.
@pytest.mark.parametrize(
    ("sizes", "keys", "expected"),
    [
        case("TRL's default", [12, 12, 12], {}, None, marks=needs_trl_1),
        case("auto", [12, 12, 12], loading(device_map="auto"), None),
        case("too few", [6, 6], loading(device_map="auto"), "error"),
        case("no map", [12, 12, 12], loading(device_map=None), "error"),
        case("one device", [12, 12, 12], loading(device_map={"": 0}), "error"),
        case("several processes", [12, 12, 12], {"num_processes": 3}, "error"),
        case("the smallest rank", [80, 12], {"num_processes": 2}, "error"),
        case("the recipe hides GPUs", [12, 12, 12], {"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "error"),
        case("balanced on unlike GPUs", [6, 80], {}, "error"),
        case("max_memory spares the small one", [6, 80], loading(device_map="auto", max_memory={1: "70GiB"}), None),
        case("sequential fills the first", [12, 12, 12], loading(device_map="sequential"), "error"),
        case("paged", [12], {"optim": "paged_adamw_32bit"}, None, marks=()),
        case("paged in 8 bits", [12], {"optim": "paged_ademamix_8bit"}, None),
        case("paged, too small", [6], {"optim": "paged_lion_32bit"}, "error"),
        case("not paged", [12], {"optim": "ademamix"}, "error"),
        case("offloaded and trained", [12], loading(device_map=LAYERS_ON_CPU), "warning"),
        case("offloaded by TRL's default", [3], {"use_peft": True}, "error"),
        case("offloaded by max_memory", [3], {"use_peft": True} | loading(device_map="auto"), "warning"),
        case("FSDP offloads", [10, 10], {"num_processes": 2, "fsdp": "full_shard offload auto_wrap"}, None),
        case("FSDP", [10, 10], {"num_processes": 2, "fsdp": "full_shard auto_wrap"}, "error"),
    ],
)
def test_an_error_is_given_only_where_the_job_cannot_run(check, machine, sizes, keys, expected):
    machine(*sizes)
    report = check(**SHORT | keys)
    assert severity(report) == expected, (finding_of(report), report["plan"])


@slow
@pytest.mark.parametrize(("device", "expected"), [("cpu", None), ("nvme", None), ("none", "error")])
def test_zero_offloads(check, device, expected):
    zero = {"stage": 3, "offload_optimizer": {"device": device}, "offload_param": {"device": device}}
    report = check("--gpu-memory", "10", num_processes=2, deepspeed={"zero_optimization": zero}, **SHORT)
    assert severity(report) == expected
    assert any("DeepSpeed offloads" in each for each in memory(report)["assumed"]) == (expected is None)


@slow
def test_the_plan_says_what_it_has_assumed(check, machine):
    machine(80, 80)
    sizes = memory(check("--gpu-memory", "12", optim="paged_adamw_32bit", **SHORT))
    assert sizes["device_bytes"] == 12 * GIB and sizes["optimizer_bytes"] < GIB / 100
    assert re.search("TRL's default in one process, finds 2 free GPUs.*14.3 GiB.*paged", " ".join(sizes["assumed"]))
    assert "hub kernels are on" in sizes["assumed"][-1]
    assert "nn.DataParallel on 2 GPUs" in memory(check(**SHORT | loading(device_map=None)))["assumed"][-1]
    assert "hub kernels" not in str(memory(check(**SHORT | loading(use_kernels=False)))["assumed"])


@slow
def test_a_device_map_over_an_unknown_number_of_gpus_is_a_warning(check, machine):
    machine()
    report = check("--gpu-memory", "12", **SHORT | loading(device_map="auto"))
    assert severity(report) == "warning" and "assumes one GPU" in finding_of(report)["message"]


SCRIPT = """
import os, datasets, torch, transformers as hf, trl
{before}
model = {model}
rows = datasets.Dataset.from_list([{{"input_ids": [9] * 31 + [2]}}] * 8)
args = trl.SFTConfig("out", per_device_train_batch_size=1, report_to="none", model_init_kwargs={options})
trl.SFTTrainer(model, args, train_dataset=rows).train()
"""
LOADED = 'hf.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, device_map={!r})'


@slow
@pytest.mark.parametrize(
    ("before", "model", "options", "expected"),
    [
        ("", LOADED.format("auto"), None, None),
        ("", LOADED.format(None), None, "error"),
        ('os.environ["CUDA_VISIBLE_DEVICES"] = "2"', LOADED.format("auto"), None, "error"),
        ("", '"model"', {"dtype": "bfloat16"}, None),
        ("", '"model"', {"dtype": "bfloat16", "device_map": None}, "error"),
    ],
)
def test_the_device_map_of_a_script(check, folder, machine, before, model, options, expected):
    machine(12, 12, 12)
    (folder / "spread.py").write_text(SCRIPT.format(before=before, model=model, options=options))
    assert severity(check(target="spread.py")) == expected


def test_the_first_advice_for_float32_weights_is_bfloat16(check):
    keys = SHORT | {"use_peft": True, "dtype": None}
    first = finding_of(check("--gpu-memory", "6", **keys))["evidence"]["ways_out"][0]
    assert first["change"] == "dtype: bfloat16" and 2 * PARAMETERS < first["peak_bytes"] < 3 * PARAMETERS


@slow
@pytest.mark.parametrize(
    ("size", "keys"), [(6, {"use_peft": True}), (20, {"fp16": True}), (7, {"use_peft": True, "max_length": 1024})]
)
def test_the_advice_of_bfloat16_fits_when_it_is_taken(check, size, keys):
    keys = {"dtype": "float32", "max_length": 32, "per_device_train_batch_size": 16} | keys
    first = finding_of(check("--gpu-memory", str(size), **keys))["evidence"]["ways_out"][0]
    assert first["change"].startswith("dtype: bfloat16")
    changes = {key: json.loads(value) for key, value in re.findall(r"(\w+): (true|false|\d+)", first["change"])}
    report = check("--gpu-memory", str(size), **keys | changes | {"dtype": "bfloat16"})
    assert severity(report) is None and memory(report)["peak_bytes"] == pytest.approx(first["peak_bytes"], rel=0.02)
