"""The memory plan, and the logits that an evaluation keeps, against what a CUDA device really holds."""

import gc
from contextlib import nullcontext

import pytest
import torch

import trainguard
from benchmarks import memory
from tests import kit
from tests.gpu import devices
from tests.gpu import kit as gpu
from tests.memory import runs

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow

RULE = "memory-would-not-fit"
SIZES = runs.SIZES | {"max_position_embeddings": 256}
BY_DEFAULT = (memory.RECIPES[1], memory.RECIPES[5])
MIB = 1 << 20


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(each, marks=() if each in BY_DEFAULT else slow, id=str(tuple(each))) for each in memory.RECIPES],
)
def test_the_plan_is_within_a_tenth_of_the_measured_peak(recipe):
    if not memory.can_run(recipe):
        pytest.skip("needs Liger and a real GPU")
    counted, measured = memory.compare(recipe, tiny=True)
    assert counted == pytest.approx(measured, rel=0.1)


def job(folder, net, args=None, **parts):
    return gpu.trainer(folder, net, runs.rows(), args={"max_steps": 2, "bf16": True} | (args or {}), **parts)


def two_halves(last):
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
    return dict.fromkeys(names, 0) | dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], last)


@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=slow)])
def test_each_gpu_of_a_device_map_is_counted(tmp_path, two_devices, checkpointing):
    gc.collect()
    before = [torch.cuda.memory_allocated(index) for index in range(2)]
    net = gpu.loaded(tmp_path, config=SIZES, device_map=two_halves(1))
    built = job(tmp_path, net, {"gradient_checkpointing": checkpointing})
    plan = trainguard.check(built)._data.plan
    for index in range(2):
        torch.cuda.reset_peak_memory_stats(index)
    built.train()
    peaks = [torch.cuda.max_memory_allocated(index) - held for index, held in enumerate(before)]
    assert f"GPU {peaks.index(max(peaks))}, the fullest of the 2" in plan.device
    assert plan.memory.peak == pytest.approx(max(peaks), rel=0.1)


@slow
def test_frozen_layers_that_are_offloaded(tmp_path):
    device_map = two_halves("cpu") | {"model.norm": 0, "lm_head": 0}
    built = job(tmp_path, net := gpu.loaded(tmp_path, config=SIZES, device_map=device_map))
    assert "not be updated" in kit.only(trainguard.check(built), RULE).message
    net.model.layers[1:].requires_grad_(False)
    kit.quiet(report := trainguard.check(built), RULE)
    plan = report._data.plan
    assert plan.memory.weights == pytest.approx(sum(p.nbytes for p in net.parameters() if p.is_cuda), rel=0.02)
    assert plan.memory.peak - plan.memory.weights == pytest.approx(devices.peak_of(built.train), rel=0.1)


@slow
def test_float32_advice_is_in_the_words_of_python(tmp_path):
    built = job(tmp_path, runs.lora(gpu.loaded(tmp_path, config=SIZES)), {"per_device_train_batch_size": 1})
    peak = trainguard.check(built)._data.plan.memory.peak
    finding = kit.only(trainguard.check(built, gpu_memory=1.1 * peak / 2**30), RULE)
    assert finding.fix.startswith("Use dtype=torch.bfloat16 in from_pretrained (about")


def evaluating(folder, args=None, **parts):
    """Its evaluation has 48 MiB of logits."""
    net = gpu.loaded(folder, config={"vocab_size": 8192})
    args = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8} | (args or {})
    parts |= {"eval_dataset": kit.rows(128, 12, 12), "compute_metrics": lambda outputs: {"score": 0}}
    return gpu.trainer(folder, net, args=args, **parts)


def likeliest(logits, labels):
    return logits.argmax(-1)


KEEPING = [
    pytest.param({}, None, True, id="all"),
    pytest.param({"eval_accumulation_steps": 2}, None, False, id="moved"),
    pytest.param({"eval_accumulation_steps": 15}, None, True, id="moved late", marks=slow),
    pytest.param({"eval_do_concat_batches": False}, None, False, id="not joined", marks=slow),
    pytest.param({}, likeliest, False, id="reduced", marks=slow),
    pytest.param({}, lambda logits, labels: logits, True, id="not reduced", marks=slow),
]


@pytest.mark.parametrize(("args", "preprocess", "is_too_much"), KEEPING)
def test_kept_logits_are_held_against_the_device(tmp_path, too_large_to_copy, args, preprocess, is_too_much):
    built, room = evaluating(tmp_path, args, preprocess_logits_for_metrics=preprocess), 80 * MIB
    checked = trainguard.check(built, gpu_memory=1.2 * room / 2**30, **gpu.UNTRAINED)
    guard = kit.guard(built, **gpu.UNTRAINED)
    with devices.free_memory(room), pytest.raises(torch.OutOfMemoryError) if is_too_much else nullcontext():
        built.train()
    for report in (checked, guard.report):
        if is_too_much:
            assert "the GPU has" in kit.only(report, "eval-would-fail").message
        else:
            kit.quiet(report, "eval-would-fail")
