"""How the real job is run, by its recipe or by the arguments of its trainer and its model."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.facts.config import Recipe
from trainguard.facts.memory import Deployment

_UNCOUNTED = {
    "use_vllm": "vLLM",
    "torch_compile": "what compilation saves",
    "activation_offloading": "what offloading activations saves",
    "predict_with_generate": "generation in evaluation",
    "use_kernels": "kernels from the hub",
}
_FSDP_STAGES = {"NO_SHARD": 0, "SHARD_GRAD_OP": 2, "HYBRID_SHARD_ZERO2": 2, "FALSE": 2}
_DEFAULT_BUCKET = 500_000_000


def visible_gpu_memory() -> float | None:
    """In GiB. It asks the driver's own program, as a process that has begun to use CUDA cannot fork well."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if first and (program := shutil.which("nvidia-smi")):
        command = [program, "--query-gpu=memory.total", "--format=csv,noheader,nounits", f"--id={first}"]
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            return int(subprocess.run(command, capture_output=True, check=True, timeout=10).stdout) / 1024
    return None


def of_recipe(recipe: Recipe) -> Deployment:
    launch, given = recipe.launch, dict(recipe.training.values)
    given |= given.get("model_init_kwargs") or {}
    if not (given.get("bf16") or given.get("fp16")) and launch["mixed_precision"] in ("bf16", "fp16"):
        given[launch["mixed_precision"]] = True
    deployment = replace(of_values(given | {"deepspeed": None, "fsdp": None}), processes=recipe.processes)
    if recipe.sharding.kind == "DeepSpeed":
        prefixed = {key.removeprefix("deepspeed_config."): value for key, value in launch.values.items()}
        zero = recipe.deepspeed["zero_optimization"] or {
            "stage": recipe.sharding.zero_stage,
            **{name: {"device": prefixed.get(f"{name}_device")} for name in ("offload_optimizer", "offload_param")},
        }
        return _under_deepspeed(deployment, zero)
    if recipe.sharding.kind == "FSDP":
        launched = {key.removeprefix("fsdp_config."): value for key, value in launch.values.items()}
        return _under_fsdp(deployment, given.get("fsdp"), launched | _read(given.get("fsdp_config")))
    return deployment


def of_values(given: Mapping[str, Any]) -> Deployment:
    """`given` has the names of a trainer's arguments, and of those with which a model is loaded."""
    value, packing = given.get, given.get("quantization_config") or {}
    packing = {**given, **(packing if isinstance(packing, Mapping) else vars(packing))}
    four, eight = (packing.get(f"load_in_{bits}bit") or packing.get(f"_load_in_{bits}bit") for bits in (4, 8))
    unknown = (
        "the model is quantised in another way than by bitsandbytes"
        if value("quantization_config") and not (four or eight)
        else None
    )
    deployment = Deployment(
        on_gpu=not value("use_cpu"),
        autocast="bfloat16" if value("bf16") else "float16" if value("fp16") else None,
        flash_attention=any(part in str(value("attn_implementation")) for part in ("flash", "flex")),
        liger=bool(value("use_liger_kernel")),
        bits=4 if four else 8 if eight else None,
        double_quantisation=bool(packing.get("bnb_4bit_use_double_quant") or value("use_bnb_nested_quant")),
        stored_reference=bool(value("precompute_ref_log_probs")),
        uncounted=tuple(words for key, words in _UNCOUNTED.items() if value(key)),
        unknown="tensor, context and sequence parallelism are not counted"
        if value("parallelism_config") or value("tp_plan")
        else unknown,
    )
    if value("deepspeed"):
        return _under_deepspeed(deployment, _read(value("deepspeed")).get("zero_optimization") or {})
    return _under_fsdp(deployment, value("fsdp"), _read(value("fsdp_config"))) if value("fsdp") else deployment


def _read(config: Any) -> dict[str, Any]:
    if isinstance(config, str | Path):
        with suppress(OSError, ValueError, RecursionError):
            config = json.loads(str(config) if str(config).startswith("{") else Path(config).read_bytes())
    return dict(config) if isinstance(config, Mapping) else {}


def _under_deepspeed(deployment: Deployment, zero: Any) -> Deployment:
    if not isinstance(zero, Mapping) or not isinstance(stage := zero.get("stage"), int):
        return replace(deployment, unknown="the stage of ZeRO is not known here")

    def offloads(name: str) -> bool:
        return isinstance(part := zero.get(name), Mapping) and part.get("device") in ("cpu", "nvme")

    bucket = zero.get("reduce_bucket_size", _DEFAULT_BUCKET)
    return replace(
        deployment,
        sharding="DeepSpeed",
        stage=stage,
        offloads_optimizer=offloads("offload_optimizer"),
        offloads_weights=offloads("offload_param"),
        bucket_elements=int(bucket) if isinstance(bucket, int | float) else 0,
    )


def _under_fsdp(deployment: Deployment, options: Any, config: Mapping[str, Any]) -> Deployment:
    settings = {key.removeprefix("fsdp_"): value for key, value in config.items()}
    words = f"{options} {settings.get('sharding_strategy')} {settings.get('reshard_after_forward')}".upper()
    words = words.removeprefix("FALSE")
    return replace(
        deployment,
        sharding="FSDP",
        stage=next((stage for word, stage in _FSDP_STAGES.items() if word in words), 3),
        offloads_weights=bool("OFFLOAD" in words or settings.get("offload_params") or settings.get("cpu_offload")),
        checkpointing=bool(settings.get("activation_checkpointing")),
        unknown="hybrid sharding is not counted" if "HYBRID" in words else deployment.unknown,
    )
