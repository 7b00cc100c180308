"""How the real job will run, read from its recipe or from the arguments of its trainer and its model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.checks.config.facts import Recipe
from trainguard.checks.run.facts.memory import Deployment, LoadOptions

_UNCOUNTED = {
    "use_vllm": "vLLM",
    "torch_compile": "what compilation saves",
    "predict_with_generate": "generation in evaluation",
}
_FSDP_STAGES = {"NO_SHARD": 0, "SHARD_GRAD_OP": 2, "HYBRID_SHARD_ZERO2": 2, "FALSE": 2}
_DEFAULT_BUCKET = 500_000_000
_MODEL_CONFIG_NAMES = {"quantization_config": "quantization_config", "attn_implementation": "_attn_implementation"}


def of_recipe(recipe: Recipe) -> Deployment:
    launch, given = recipe.launch, dict(recipe.training.values)
    given |= given.get("model_init_kwargs") or {}
    if not (given.get("bf16") or given.get("fp16")) and launch["mixed_precision"] in ("bf16", "fp16"):
        given[launch["mixed_precision"]] = True
    variable = given["env"].get("CUDA_VISIBLE_DEVICES") if isinstance(given.get("env"), Mapping) else None
    dtype_key = "model_init_kwargs.dtype" if "dtype" in (given.get("model_init_kwargs") or {}) else "dtype"
    kernels = given.get("use_kernels") if given.get("model_name_or_path") else False
    deployment = replace(
        of_values(given | {"deepspeed": None, "fsdp": None}),
        processes=recipe.processes,
        loading=LoadOptions(
            given.get("device_map"), given.get("max_memory"), kernels, by_trl="model_init_kwargs" in given
        ),
        visible_devices=None if variable is None else str(variable),
        is_recipe=True,
        dtype_key=dtype_key if "dtype" in given else None,
    )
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


def of_trainer(trainer: Any, given: Mapping[str, Any]) -> Deployment:
    """`given` has the arguments that the check changed. The options of `accelerate launch` are in the accelerator."""
    args, config, state = trainer.args, getattr(trainer.model, "config", None), trainer.accelerator.state
    loading = {key: getattr(config, name, None) for key, name in _MODEL_CONFIG_NAMES.items()}
    precision = vars(args).get("mixed_precision")
    launched: dict[str, Any] = {precision: True} if precision in ("bf16", "fp16") else {}
    if deepspeed := getattr(state, "deepspeed_plugin", None):
        launched["deepspeed"] = deepspeed.deepspeed_config
    elif fsdp := getattr(state, "fsdp_plugin", None):
        offloads = getattr(fsdp.cpu_offload, "offload_params", "CPUOffload" in type(fsdp.cpu_offload).__name__)
        launched |= {"fsdp": True, "fsdp_config": vars(fsdp) | {"cpu_offload": offloads or fsdp.cpu_offload is True}}
    deployment = of_values(vars(args) | launched | loading | dict(given))
    return replace(deployment, processes=args.world_size if args.world_size > 1 else None)


def of_values(given: Mapping[str, Any]) -> Deployment:
    """`given` has training arguments and `from_pretrained` arguments, by name."""
    value, quantization = given.get, given.get("quantization_config") or {}
    quantization = {**given, **(quantization if isinstance(quantization, Mapping) else vars(quantization))}
    four, eight = (quantization.get(f"load_in_{bits}bit") or quantization.get(f"_load_in_{bits}bit") for bits in (4, 8))
    unknown = (
        "only bitsandbytes quantization is supported" if value("quantization_config") and not (four or eight) else None
    )
    checkpointing = [_read(value(f"{name}_checkpointing_kwargs")) for name in ("gradient", "activation")]
    deployment = Deployment(
        on_gpu=not value("use_cpu"),
        autocast="bfloat16" if value("bf16") else "float16" if value("fp16") else None,
        flash_attention=any(part in str(value("attn_implementation")) for part in ("flash", "flex")),
        liger=bool(value("use_liger_kernel")),
        bits=4 if four else 8 if eight else None,
        double_quantisation=bool(quantization.get("bnb_4bit_use_double_quant") or value("use_bnb_nested_quant")),
        stored_reference=bool(value("precompute_ref_log_probs")),
        may_spread="device_map" not in (value("model_init_kwargs") or {}),
        offloads_activations=bool(value("activation_offloading") or any(each.get("offload") for each in checkpointing)),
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
        return replace(deployment, unknown="the ZeRO stage is unknown")

    def offloads(name: str, older_name: str) -> bool:
        device = part.get("device") if isinstance(part := zero.get(name), Mapping) else None
        return device in ("cpu", "nvme") or bool(zero.get(older_name))

    bucket = zero.get("reduce_bucket_size", _DEFAULT_BUCKET)
    return replace(
        deployment,
        sharding="DeepSpeed",
        stage=stage,
        offloads_optimizer=offloads("offload_optimizer", "cpu_offload"),
        offloads_weights=offloads("offload_param", "cpu_offload_param"),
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
