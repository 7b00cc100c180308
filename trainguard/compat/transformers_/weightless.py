"""A model without weights, and a Trainer around it that needs no hardware and reaches no service."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from accelerate import init_empty_weights
from transformers.models.auto import modeling_auto

# `from_pretrained` defaults to float32 in 4.x, and to the checkpoint's dtype since. Goes with transformers 4.57.
LOADS_SAVED_DTYPE = int(transformers.__version__.split(".")[0]) >= 5

# Arguments that need hardware, a package or a service. Trainer's default for each is "off".
_NEEDS_MACHINE = (
    "bf16",
    "fp16",
    "bf16_full_eval",
    "fp16_full_eval",
    "tf32",
    "deepspeed",
    "fsdp",
    "fsdp_config",
    "parallelism_config",
    "ddp_backend",
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
    "use_liger_kernel",
)
_REACHES_OUT = ("push_to_hub", "enable_jit_checkpoint", "local_rank")
_EXCLUSIVE = (("fp16", "bf16"), ("fp16_full_eval", "bf16_full_eval"), ("fsdp", "deepspeed"))


class WeightlessTrainer(transformers.Trainer):
    # Private in 4.57 to 5.x. Goes when Trainer leaves a model on the meta device where it is.
    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Parameters on the meta device have no data to move."""


def arguments(given: Mapping[str, Any], scratch: Path) -> tuple[dict[str, Any], list[str]]:
    """`TrainingArguments` values for checking, and the hardware settings that were switched off in them."""
    for first, second in _EXCLUSIVE:  # Trainer would refuse these on any machine, but will not see them here.
        if given.get(first) and given.get(second):
            raise ValueError(f"{first} and {second} cannot both be set")
    kept = {key: value for key, value in given.items() if key not in (*_NEEDS_MACHINE, *_REACHES_OUT)}
    local = {"output_dir": str(scratch), "use_cpu": True, "report_to": "none"}
    return kept | local, [key for key in _NEEDS_MACHINE if given.get(key)]


def needs_kernels(attention: str | None) -> bool:
    """Whether an `attn_implementation` needs a GPU, a compiler or a kernel from the hub."""
    return attention is not None and any(part in attention for part in ("flash", "flex", "/"))


def model(auto_class: Any, config: Any, **options: Any) -> Any:
    """Parameters on the meta device, real buffers."""
    with init_empty_weights(include_buffers=False):
        built = auto_class.from_config(config, **options)
    built.tie_weights()  # `init_empty_weights` copies a parameter on assignment, which unties it.
    return built


def language_heads(config: Any) -> dict[str, str]:
    """The class name of the model's `masked` and `causal` heads, for those that it has."""
    # The tables are not exported in 4.57 to 5.x. The exported mappings import a model's code to give its name.
    tables = {
        "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    }
    remote = getattr(config, "auto_map", None) or {}
    names = {kind: remote.get(auto) or table.get(config.model_type) for kind, (auto, table) in tables.items()}
    return {kind: name.rpartition(".")[2] for kind, name in names.items() if name}
