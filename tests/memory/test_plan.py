"""The plan of a job for a GPU, which this machine need not have: what is counted, the verdict, and the ways out."""

import json
import re

import pytest
import torch

import trainguard
from tests import kit
from tests.memory import runs
from tests.memory.jobs import GIB, LAYERS, LENGTH, PARAMETERS, PROJECTIONS, ROWS, RULE, finding_of, memory
from trainguard import cli

pytestmark = pytest.mark.usefixtures("configs_in_this_process")


def test_the_plan_in_json_and_on_the_page(check, folder):
    report = check("--html", "plan.html", "--gpu-memory", "80")
    plan, sizes = report["plan"], memory(report)
    assert (plan["parameters"], plan["trainable_parameters"], plan["steps"]) == (PARAMETERS, PARAMETERS, 16)
    assert plan["tokens"] == 2 * report["coverage"]["summary"]["train"]["tokens"]
    parts = [sizes[f"{name}_bytes"] for name in ("weights", "gradients", "optimizer", "activations")]
    assert parts[:3] == pytest.approx([2 * PARAMETERS, 2 * PARAMETERS, 4 * PARAMETERS], rel=1e-3)
    assert sum(parts) == sizes["peak_bytes"] and RULE in report["checked"] and finding_of(report) is None
    page = (folder / "plan.html").read_text()
    assert page.count('<rect class="part') == 4 and f"a batch of {ROWS} x 1,024" in page
    assert "training fits in 80.0 GiB: it needs about " in page


def test_a_job_that_leaves_no_room_for_the_allocator_is_not_said_to_fit(check, folder):
    size = memory(check())["peak_bytes"] / GIB + 0.1
    assert finding_of(check("--html", "plan.html", "--gpu-memory", str(size)))["severity"] == "warning"
    assert " fits in " not in (folder / "plan.html").read_text()


def test_without_a_device_nothing_is_judged(check):
    report = check()
    assert memory(report)["peak_bytes"] and RULE in {entry["rule"] for entry in report["not_applicable"]}


@pytest.mark.parametrize(
    ("keys", "part", "size"),
    [
        ({"use_peft": True, "load_in_4bit": True}, "weights", 2 * PARAMETERS - PROJECTIONS * (2 - 9 / 16)),
        ({"use_peft": True, "load_in_8bit": True}, "weights", 2 * PARAMETERS - PROJECTIONS),
        ({"optim": "adamw_bnb_8bit"}, "optimizer", 2 * PARAMETERS + 6 * 128_256 * 4096),
        ({"num_processes": 4}, "gradients", 4 * PARAMETERS),
        ({"num_processes": 4, "fsdp": "full_shard auto_wrap"}, "optimizer", 8 * PARAMETERS / 4),
        ({"num_processes": 4, "deepspeed": {"zero_optimization": {"stage": 1}}}, "optimizer", 12 * PARAMETERS / 4),
        ({"num_processes": 4, "deepspeed": {"zero_optimization": {"stage": 2}}}, "gradients", 2 * PARAMETERS / 4),
        ({"num_processes": 4, "deepspeed": {"zero_optimization": {"stage": 3}}}, "weights", 2 * PARAMETERS / 4),
        ({"deepspeed": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}}, "optimizer", 0),
        ({"data": "pairs", "beta": 0.1}, "weights", 4 * PARAMETERS),
        ({"data": "pairs", "precompute_ref_log_probs": True}, "weights", 2 * PARAMETERS),
    ],
)
def test_what_the_check_switches_off_is_counted(check, keys, part, size):
    assert memory(check(**keys))[f"{part}_bytes"] == pytest.approx(size, rel=0.02)


def test_kernels_and_checkpointing_spare_activations(check):
    plain = {"use_peft": True, "gradient_checkpointing": False, "attn_implementation": "eager"}
    changes = [{}, {"attn_implementation": "sdpa"}, {"attn_implementation": "flash_attention_2"}]
    changes += [changes[-1] | {"use_liger_kernel": True}, changes[-1] | {"gradient_checkpointing": True}]
    eager, sdpa, flash, liger, checkpointed = (memory(check(**plain | each))["activations_bytes"] for each in changes)
    assert eager - sdpa > LAYERS * ROWS * 32 * LENGTH**2 * 4  # The scores, in float32.
    assert sdpa > flash > max(liger, checkpointed)


def test_it_is_an_error_only_where_the_state_alone_is_too_large(check):
    report = check("--gpu-memory", "12")
    assert report["verdict"] == "fail" and "state alone take 14.3 GiB" in finding_of(report)["message"]
    assert re.search("LoRA.*FSDP over", finding_of(report)["fix"], re.DOTALL)
    report = check("--gpu-memory", "15")
    assert (report["verdict"], finding_of(report)["severity"]) == ("pass", "warning")


def test_each_way_out_fits_when_it_is_taken(check):
    keys = {"use_peft": True, "gradient_checkpointing": False, "per_device_train_batch_size": 16}
    peak = memory(check(**keys))["peak_bytes"]
    device = str(0.95 * peak / GIB)
    ways = finding_of(check("--gpu-memory", device, **keys))["evidence"]["ways_out"]
    assert "gradient_checkpointing: true" in [way["change"] for way in ways] and "batch_size" in ways[0]["change"]
    for way in ways:
        changes = {key: json.loads(value) for key, value in re.findall(r"(\w+): (\w+)", way["change"])}
        report = check("--gpu-memory", device, **keys | changes)
        assert finding_of(report) is None and memory(report)["peak_bytes"] == pytest.approx(way["peak_bytes"], rel=0.02)
    assert finding_of(check("--gpu-memory", device, auto_find_batch_size=True, **keys)) is None


def test_what_cannot_be_counted_is_said(check):
    keys = {"reward_funcs": ["own"], "num_generations": 2, "max_length": None, "max_completion_length": 2048}
    own, served = (memory(check(data="pairs", use_peft=True, use_vllm=vllm, **keys)) for vllm in (False, True))
    assert served["not_counted"] == ["vLLM"] and own["not_counted"] == []
    report = check("--gpu-memory", "80", deepspeed="only-on-the-cluster.json")
    assert memory(report) is None and any("ZeRO stage" in entry["reason"] for entry in report["skipped"])


SCRIPT = """
import torch, transformers as hf, peft
packing = hf.BitsAndBytesConfig(load_in_4bit=True)
model = hf.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, quantization_config=packing)
model = peft.get_peft_model(model, peft.LoraConfig())
rows = [{"input_ids": [9] * 512, "labels": [9] * 512}] * 8
hf.Trainer(model, hf.TrainingArguments("out", bf16=True, report_to="none"), train_dataset=rows).train()
"""


def test_a_script_is_counted_as_it_asks_to_be_run(check, folder):
    (folder / "train.py").write_text(SCRIPT)
    sizes = memory(check(target="train.py"))
    assert sizes["weights_bytes"] == pytest.approx(2 * PARAMETERS - PROJECTIONS * (2 - 9 / 16), rel=0.02)
    assert sizes["activations_bytes"] > 3 * 8 * 512 * 128_256 * 4  # The logits in float32, and their loss.


@pytest.mark.parametrize("size", ["0", "-1", "nan", "inf", "80GB"])
def test_a_size_that_is_none(size, capsys):
    assert cli.run(["check", "--gpu-memory", size, "configs/tiny-causal.yaml"]) == 2
    assert "--gpu-memory" in capsys.readouterr().err


def test_a_kernel_of_the_users_own_leaves_it_uncounted(tmp_path):
    net = runs.model()
    net.lm_head.register_forward_pre_hook(lambda _, args: args[0].data_ptr() and None)
    report = trainguard.check(runs.trainer(tmp_path, net), gpu_memory=1)
    assert report.verdict == "pass" and "memory: not counted" in repr(report)
    assert "custom kernel" in next(entry.reason for entry in report.skipped if entry.rule == RULE)


def test_evaluation_that_keeps_all_logits_has_its_own_way_out(tmp_path):
    finding = kit.only(trainguard.check(runs.evaluating(tmp_path), gpu_memory=0.05), RULE)
    assert "an evaluation batch" in finding.message and "eval_accumulation_steps" in finding.fix


def small_device(folder, **args):
    def allocate(module, inputs):
        if inputs[0].numel() > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    net, data = kit.model(), kit.rows(16, 8, 8)
    data[13] = kit.rows(1, 30, 30)[0]
    net.get_input_embeddings().register_forward_pre_hook(allocate)
    return runs.trainer(folder, net, data, max_steps=4, **args)


def test_an_out_of_memory_error_stays_as_it_is_and_gets_a_diagnosis(tmp_path):
    guard = kit.guard(built := small_device(tmp_path))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        built.train()
    finding = kit.only(guard.report, RULE)
    assert (type(caught.value), str(caught.value)) == (torch.OutOfMemoryError, "CUDA out of memory.")
    assert finding.message in caught.value.__notes__[0] and (finding.step, finding.rows) == (4, (12, 13, 14, 15))
    assert "4 x 30, where the usual batch is 8 tokens long" in finding.message and "batch_size: 2 with" in finding.fix
    assert finding.evidence["optimizer_bytes"] > 2 * finding.evidence["weights_bytes"] > 0


def test_auto_find_batch_size_still_works(tmp_path):
    kit.quiet(kit.train(built := small_device(tmp_path, auto_find_batch_size=True)), RULE)
    assert built._train_batch_size < 4
