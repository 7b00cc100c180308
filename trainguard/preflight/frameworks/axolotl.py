"""Axolotl (0.19)."""

from collections.abc import Collection, Mapping
from pathlib import Path
from pkgutil import resolve_name

from trainguard.checks.config.readers.read import Config
from trainguard.preflight.frameworks.base import Framework, Values

_MARKERS = {
    *("base_model", "sequence_len", "micro_batch_size", "val_set_size", "sample_packing", "dataset_prepared_path"),
    "adapter",
}
_ATTENTION = ("flash_attention", "flex_attention", "xformers_attention", "sage_attention", "s2_attention")
# Axolotl turns these on by itself.
_ON_BY_DEFAULT = ("bf16", "tf32", "lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_KERNEL_PLUGINS = ("liger.", "cut_cross_entropy.", "kernels.")


class Axolotl(Framework):
    name, title, distribution = "axolotl", "Axolotl", "axolotl"
    needs_machine = (
        *(*_ATTENTION, "flash_attn_*", "flash_optimum", "bf16", "fp16", "bfloat16", "float16", "tf32", "fp8*"),
        *("load_in_?bit", "bnb_config_kwargs", "qlora_sharded_model_loading", "gptq", "quantize_moe_experts"),
        *("deepspeed", "deepcompile", "fsdp*", "dp_*_size", "*_parallel_size", "sequence_parallel_degree"),
        *("heads_k_stride", "ring_attn_func", "use_ray", "torch_compile*", "lora_*_kernel", "unsloth_*", "liger_*"),
        *("cut_cross_entropy", "use_kernels", "use_s*moe", "tiled_mlp*", "*_offloading", "precompute_ref_log_probs"),
    )
    needs_service = ("*wandb*", "*mlflow*", "*comet*", "*trackio*", "use_tensorboard", "hub_*", "push_dataset_to_hub")
    validators = ("axolotl.utils.schemas", "axolotl.utils.config", "pydantic")
    refuses_unknown_keys = False
    prepared_key = "dataset_prepared_path"

    def recognises(self, config: Config) -> bool:
        keys = config.entries.keys()
        return len(keys & _MARKERS) >= 2 or ("base_model" in keys and "model_name_or_path" not in keys)

    def command(self, path: str, values: Values) -> list[str]:
        return ["axolotl.cli.main", "train", path]

    def one_process(self, path: str, values: Values) -> list[str]:
        return ["axolotl.cli.train", path]

    def known_keys(self, values: Values) -> Collection[str]:
        from axolotl.integrations.base import load_plugin
        from axolotl.utils.schemas.config import AxolotlInputConfig

        plugin_schemas = filter(None, (load_plugin(name).get_input_args() for name in values.get("plugins") or ()))
        schemas = [AxolotlInputConfig, *(resolve_name(":".join(name.rsplit(".", 1))) for name in plugin_schemas)]
        return {
            key for each in schemas for name, field in each.model_fields.items() for key in (name, field.alias or name)
        }

    def asks_for_attention_kernel(self, values: Values) -> bool:
        return any(map(values.get, _ATTENTION)) or _is_kernel(values.get("attn_implementation"))

    def for_checking(self, values: Values, scratch: Path) -> Values:
        changes: Values = dict.fromkeys(_ON_BY_DEFAULT, False)
        if values.get("adapter") == "qlora":
            changes["adapter"] = "lora"
        if _is_kernel(values.get("attn_implementation")):
            changes["attn_implementation"] = "sdpa"
        if isinstance(plugins := values.get("plugins"), list):
            others = (
                name
                for name in plugins
                if not str(name).removeprefix("axolotl.integrations.").startswith(_KERNEL_PLUGINS)
            )
            changes["plugins"] = list(others) or None
        if not Path(str(values.get(self.prepared_key) or scratch / "absent")).is_dir():
            changes[self.prepared_key] = str(scratch / "prepared")
        return changes

    def environment(self, values: Values) -> Mapping[str, str]:
        return {"AXOLOTL_DO_NOT_TRACK": "1"}


def _is_kernel(attention: object) -> bool:
    return attention not in (None, "eager", "sdpa")
