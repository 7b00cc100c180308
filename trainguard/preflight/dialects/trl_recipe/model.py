"""The model and the tokenizer of a recipe, where TRL is not left to load them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from trainguard.compat import trl_trainers
from trainguard.compat.transformers_ import weightless
from trainguard.preflight.errors import BadInput, as_bad_input

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.index.json")
_HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "token", "subfolder", "local_files_only")
_NEEDS_MACHINE = ("quantization_config", "device_map", "use_kernels", "tp_plan", "max_memory")


@dataclass(frozen=True)
class Source:
    name: str
    options: dict[str, Any]
    """What TRL's script passes to `from_pretrained`."""
    where: str

    @property
    def has_weights(self) -> bool:
        folder = Path(self.name)
        return not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)

    @property
    def disabled(self) -> list[str]:
        attention = ["attn_implementation"] if weightless.needs_kernels(self.options["attn_implementation"]) else []
        return attention + [f"model_init_kwargs.{key}" for key in _NEEDS_MACHINE if self.options.get(key)]

    @property
    def _hub(self) -> dict[str, Any]:
        return {key: self.options[key] for key in _HUB_OPTIONS if self.options.get(key) is not None}

    def tokenizer(self, model_config: Any) -> Any:
        sees = "vision_config" in model_config.sub_configs
        with as_bad_input("model", f"cannot load a tokenizer from {self.name!r}", self.where):
            auto = transformers.AutoProcessor if sees else transformers.AutoTokenizer
            loaded = auto.from_pretrained(self.name, **self._hub)
        tokenizer = getattr(loaded, "tokenizer", loaded)
        # Given a config.json alone, Transformers 5 makes up a tokenizer that knows next to nothing but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise BadInput("model", f"{self.name!r} has no tokenizer files", self.where)
        return loaded

    def config(self) -> Any:
        is_path = self.name.startswith((".", "/", "~")) or self.name.count("/") > 1 or Path(self.name).is_dir()
        if is_path and not Path(self.name, self.options.get("subfolder") or "", "config.json").is_file():
            raise BadInput("model", f"{self.name!r} is not a folder with a config.json", self.where)
        not_settings = (*_NEEDS_MACHINE, *_HUB_OPTIONS, "dtype", "torch_dtype", "attn_implementation")
        settings = {key: value for key, value in self.options.items() if key not in not_settings}
        with as_bad_input("model", f"cannot load the model {self.name!r}", self.where):
            return transformers.AutoConfig.from_pretrained(self.name, **self._hub, **settings)

    def model(self, *, checking: bool, weights: bool) -> Any:
        """A folder without weights gives random ones."""
        config = self.config()
        attention, dtype = self.options["attn_implementation"], self.options["dtype"]
        with as_bad_input("model", "cannot build the model", self.where):
            options = {
                "attn_implementation": None if checking and weightless.needs_kernels(attention) else attention,
                "dtype": (config.dtype or torch.float32) if dtype in ("auto", None) else getattr(torch, dtype),
            }
            if weights and self.has_weights:
                kind = trl_trainers.model_class(config)
                return kind.from_pretrained(self.name, config=config, **options, **self._hub)
            trusted = self.options["trust_remote_code"]
            return trl_trainers.fresh_model(config, empty=not weights, trust_remote_code=trusted, **options)
