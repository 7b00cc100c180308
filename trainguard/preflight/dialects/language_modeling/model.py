"""The model's config, the tokenizer and the model."""

from pathlib import Path
from typing import Any

import torch
import transformers

from trainguard.compat.transformers_ import weightless
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects.language_modeling.keys import Keys
from trainguard.preflight.errors import BadInput, as_bad_input

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.index.json")


def load_model_config(config: Config, keys: Keys) -> Any:
    source = keys.config_name or keys.model_name_or_path
    where = config.where("config_name", "model_name_or_path", "model_type")
    if source and Path(source).is_dir() and not (Path(source) / "config.json").is_file():
        raise BadInput("model", f"the model folder {source!r} has no config.json", where)
    with as_bad_input("model", f"cannot load the model {source or keys.model_type!r}", where):
        if source:
            return transformers.AutoConfig.from_pretrained(source, **hub_options(keys))
        model_config = transformers.AutoConfig.for_model(keys.model_type)
        if keys.config_overrides:
            model_config.update_from_string(keys.config_overrides)
        return model_config


def is_masked(config: Config, model_config: Any) -> bool:
    """`architectures` decides. Where it names no language-modelling head, the heads that the model has do."""
    heads = weightless.language_heads(model_config)
    if not heads:
        message = f"a {model_config.model_type} model has neither a causal nor a masked language-modelling head"
        raise BadInput("model", message, config.where("config_name", "model_name_or_path", "model_type"))
    named = [kind for kind, name in heads.items() if name in (model_config.architectures or ())] or list(heads)
    return named == ["masked"] if len(named) == 1 else not getattr(model_config, "is_decoder", False)


def load_tokenizer(config: Config, keys: Keys) -> Any:
    source = keys.tokenizer_name or keys.model_name_or_path
    where = config.where("tokenizer_name", "model_name_or_path")
    with as_bad_input(
        "model", f"cannot load a tokenizer from {source!r} (tokenizer_name can name another place)", where
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, use_fast=keys.use_fast_tokenizer, **hub_options(keys)
        )
    # Given a config.json alone, Transformers 5 makes up a tokenizer that knows next to nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise BadInput("model", f"{source!r} has no tokenizer files: set tokenizer_name", where)
    return tokenizer


def load_model(config: Config, keys: Keys, model_config: Any, *, masked: bool, weights: bool, checking: bool) -> Any:
    """The embedding is never resized: a tokenizer that does not fit is a finding."""
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    source = keys.model_name_or_path
    attention = keys.attn_implementation
    if checking and weightless.needs_kernels(attention):
        attention = None
    options = {"dtype": dtype_of(config, keys, model_config), "attn_implementation": attention}
    with as_bad_input(
        "model", "cannot build the model", config.where("model_name_or_path", "config_name", "model_type")
    ):
        if not weights:
            return weightless.model(auto, model_config, trust_remote_code=keys.trust_remote_code, **options)
        if source and has_weight_files(source):
            return auto.from_pretrained(source, config=model_config, **options, **hub_options(keys))
        return auto.from_config(model_config, trust_remote_code=keys.trust_remote_code, **options)


def dtype_of(config: Config, keys: Keys, model_config: Any) -> torch.dtype:
    name = keys.dtype or keys.torch_dtype
    if name not in (None, *_DTYPES):
        message = f"dtype must be one of {', '.join(_DTYPES)}, not {name!r}"
        raise BadInput("config", message, config.where("dtype", "torch_dtype"))
    if name == "auto" or (name is None and weightless.LOADS_SAVED_DTYPE):
        return model_config.dtype or torch.float32
    return getattr(torch, name or "float32")


def has_weight_files(source: str) -> bool:
    folder = Path(source)
    return not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def hub_options(keys: Keys) -> dict[str, Any]:
    return {
        "revision": keys.model_revision,
        "cache_dir": keys.cache_dir,
        "token": keys.token,
        "trust_remote_code": keys.trust_remote_code,
    }
