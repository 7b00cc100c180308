"""ms-swift (4)."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from trainguard.checks.config.readers.launch import RECIPE_KEYS
from trainguard.checks.config.readers.read import Config
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode import swift_
from trainguard.preflight.frameworks.base import Framework, Values

_MARKERS = {
    *("dataset", "template", "tuner_type", "train_type", "rlhf_type", "use_hf", "check_model", "add_version"),
    *("split_dataset_ratio", "val_dataset", "lora_rank", "target_modules", "truncation_strategy", "loss_scale"),
}
_ENVIRONMENT = "ENV"
_LAUNCHER_VARIABLES = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")


class Swift(Framework):
    name, title, distribution = "swift", "ms-swift", "ms-swift"
    needs_machine = (
        *("quant_method", "quant_bits", "bnb_4bit_*", "bf16", "fp16", "tf32", "deepspeed*", "zero_hpz_*", "fsdp*"),
        *("device_map", "max_memory", "use_liger_kernel", "sequence_parallel_size", "tuner_backend", "use_ray"),
        *("use_vllm", "use_flash_ckpt"),
    )
    needs_service = ("push_to_hub", "hub_model_id", "swanlab_*")
    validators = ("swift.arguments", "swift.trainers.arguments", "swift.rlhf_trainers.arguments")

    def recognises(self, config: Config) -> bool:
        keys = config.entries.keys()
        return isinstance(config.value("model"), str) and not keys & RECIPE_KEYS and bool(keys & _MARKERS)

    def command(self, path: str, values: Values) -> list[str]:
        return ["swift.cli.main", _task(values), path]

    def one_process(self, path: str, values: Values) -> list[str]:
        """Only the `swift` command reads a config. The module that it starts takes each key as an option."""
        words = [f"swift.cli.{_task(values)}"]
        for key, value in values.items():
            if key != _ENVIRONMENT:
                parts = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
                words += [f"--{key}", *map(str, parts)]
        return words

    def known_keys(self, values: Values) -> Collection[str]:
        from swift.arguments import RLHFArguments, SftArguments

        schema = RLHFArguments if _task(values) == "rlhf" else SftArguments
        return {_ENVIRONMENT, *(field.name for field in dataclasses.fields(schema) if field.init)}

    def asks_for_attention_kernel(self, values: Values) -> bool:
        return str(values.get("attn_impl")).startswith("flash")

    def for_checking(self, values: Values, scratch: Path) -> Values:
        """`attn_impl` stays, since packing is rejected without it. The model is still loaded without it."""
        return {"report_to": "none", "check_model": False, "logging_dir": str(scratch / "runs")}

    def environment(self, values: Values) -> Mapping[str, str]:
        given = values.get(_ENVIRONMENT) or {}
        return {name: str(value) for name, value in given.items() if name not in _LAUNCHER_VARIABLES}

    def skip_weight_downloads(self, patcher: Patcher) -> None:
        swift_.skip_weight_downloads(patcher)


def _task(values: Values) -> str:
    """A config does not say which command it is for. One for `swift pt` is treated as one for `swift sft`."""
    return "rlhf" if "rlhf_type" in values else "sft"
