"""DeepSpeed and FSDP settings. `test_agreement.py` compares the errors with those of the real Trainer."""

import json
import os
from pathlib import Path

import pytest
import yaml
from transformers.integrations import is_deepspeed_zero3_enabled

from tests.preflight import jobs

pytestmark = pytest.mark.usefixtures("in_jobs_folder")

BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
ONLY_MODEL = {"save_only_model": True}
WRAP = {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def zero(stage=2, **schedule):
    return {"deepspeed": {"zero_optimization": {"stage": stage}, "scheduler": {"params": schedule}}}


def fsdp(**settings):
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": settings}


def launched(kind, **sections):
    return {"distributed_type": kind, "num_processes": 1 if kind == "NO" else 2, **sections}


def check(keys, launch=None, model="llama"):
    Path("launch.yaml").write_text(yaml.safe_dump(launch))
    options = ["--accelerate-config", "launch.yaml"] if launch else []
    ignored = ["--ignore", "layout,labels,run,update"]  # They take most of the time.
    return jobs.check(jobs.files(model, "text", block_size=16) | keys, *options, *ignored)


def conflicts(report):
    return [finding["evidence"]["key"] for finding in report["findings"] if finding["rule"] == "config-conflict"]


@pytest.mark.parametrize(
    ("keys", "launch", "key", "fix"),
    [
        (zero() | BEST | ONLY_MODEL, None, "save_only_model", {"load_best_model_at_end": False}),
        (BEST | ONLY_MODEL, launched("DEEPSPEED"), "save_only_model", {"save_only_model": False}),
        (BEST | ONLY_MODEL, launched("FSDP"), "save_only_model", {"save_only_model": False}),
        (ONLY_MODEL, launched("FSDP", fsdp_config={"fsdp_version": 2}), "save_only_model", {"save_only_model": False}),
        (zero(3) | {"auto_find_batch_size": True}, None, "auto_find_batch_size", zero(2)),
        (
            {"auto_find_batch_size": True},
            launched("DEEPSPEED", deepspeed_config={"zero_stage": 3}),
            "auto_find_batch_size",
            {"auto_find_batch_size": False},
        ),
        ({"deepspeed": {"gradient_clipping": "auto"}}, None, "deepspeed", zero(0)),
        ({"deepspeed": json.dumps(zero()["deepspeed"] | {"gradient_clipping": 2})}, None, "gradient_clipping", zero()),
        (fsdp(activation_checkpointing=True) | {"gradient_checkpointing": True}, None, "fsdp_config", fsdp()),
        ({"fsdp": "full_shards"}, None, "fsdp", {"fsdp": "full_shard"}),
        (fsdp(), launched("NO"), "distributed_type", {"fsdp": None}),
    ],
)
def test_a_refusal_is_found_without_the_model(keys, launch, key, fix):
    assert conflicts(check(keys, launch, "./absent")) == [key]
    mended = check(keys | fix, launch, "./absent")
    assert conflicts(mended) == [] and [entry["rule"] for entry in mended["skipped"]] == ["model"]


def test_the_schedule_is_compared_with_the_number_of_steps():
    run = {"per_device_train_batch_size": 1, "num_train_epochs": 4, "warmup_steps": 3}
    launch = launched("MULTI_GPU")
    fitting = check(run | zero(warmup_num_steps=3, total_num_steps="auto"), launch)
    steps = int(fitting["coverage"]["summary"]["steps"].split()[-3])
    assert fitting["verdict"] == "pass" and steps > 4
    assert check(run | zero(total_num_steps=steps), launch)["verdict"] == "pass"
    wrong = check(run | zero(warmup_num_steps=4, total_num_steps=steps + 1), launch)
    assert sorted(conflicts(wrong)) == ["scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps"]


def test_without_a_launch_the_number_of_steps_is_not_judged():
    report = check(zero(total_num_steps=1234))
    assert report["verdict"] == "pass" and any("total_num_steps" in entry["reason"] for entry in report["skipped"])


def test_fsdp_cannot_wrap_a_class_of_another_model():
    (finding,) = check(fsdp(transformer_layer_cls_to_wrap="GPT2Block"))["findings"]
    assert (finding["rule"], finding["fix"]) == (
        "config-conflict",
        "Set transformer_layer_cls_to_wrap to LlamaDecoderLayer",
    )
    launch = launched("FSDP", fsdp_config=WRAP | {"fsdp_transformer_layer_cls_to_wrap": "GPT2Block"})
    assert conflicts(check({}, launch)) == ["transformer_layer_cls_to_wrap"]
    assert check({}, launch, "gpt2")["verdict"] == "pass"


def test_settings_that_the_libraries_cannot_read_are_incomplete():
    report = check({"deepspeed": zero()["deepspeed"] | {"fp16": True}})
    assert (report["verdict"], report["findings"]) == ("incomplete", [])


def test_validating_switches_nothing_on():
    assert check(zero(3))["verdict"] == check(fsdp(cpu_ram_efficient_loading=True))["verdict"] == "pass"
    assert not is_deepspeed_zero3_enabled() and not [name for name in os.environ if "FSDP" in name]
