"""LLaMA-Factory (0.9)."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from trainguard.checks.config.readers.read import Config
from trainguard.preflight.frameworks.base import Framework, Values

_MARKERS = {
    *("stage", "finetuning_type", "cutoff_len", "template", "lora_target", "dataset", "dataset_dir", "plot_loss"),
    "pref_beta",
}


class LlamaFactory(Framework):
    name, title, distribution = "llamafactory", "LLaMA-Factory", "llamafactory"
    needs_machine = (
        *("quantization_*", "double_quantization", "bf16", "fp16", "pure_bf16", "tf32", "fp8*", "deepspeed", "fsdp*"),
        *("flash_attn", "enable_liger_kernel", "use_unsloth*", "use_kt", "use_mca", "use_ray", "use_hyper_parallel"),
    )
    needs_service = ("use_swanlab", "push_to_hub", "plot_loss")
    validators = ("llamafactory.hparams", "llamafactory.data.template", "transformers.hf_argparser")
    prepared_key = "tokenized_path"

    def recognises(self, config: Config) -> bool:
        return len(config.entries.keys() & _MARKERS) >= 2

    def command(self, path: str, values: Values) -> list[str]:
        return ["llamafactory.cli", "train", path]

    def one_process(self, path: str, values: Values) -> list[str]:
        return ["llamafactory.launcher", path]

    def known_keys(self, values: Values) -> Collection[str]:
        from llamafactory.hparams.parser import _TRAIN_ARGS

        return {field.name for schema in _TRAIN_ARGS for field in dataclasses.fields(schema) if field.init}

    def asks_for_attention_kernel(self, values: Values) -> bool:
        return str(values.get("flash_attn")).startswith("fa")

    def for_checking(self, values: Values, scratch: Path) -> Values:
        is_there = Path(str(values.get(self.prepared_key) or scratch / "absent")).is_dir()
        return {"report_to": "none"} | ({} if is_there else {self.prepared_key: None})
