"""`from_pretrained` without the weights, and what scripts then do to such a model."""

import copy
import importlib.metadata
import importlib.util
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers.utils import find_adapter_config_file

from trainguard.compat.models import has_weights
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_ import placing, weightless

Method = Callable[..., Any]

_FIRST_WITH_BF16 = (8, 0)
_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_HARDWARE_ARGUMENTS = (
    *("quantization_config", "load_in_4bit", "load_in_8bit", "device_map", "max_memory", "use_flash_attention_2"),
    *("distributed_config", "device_mesh", "tp_plan", "tp_size", "use_kernels", "kernel_config", "kernels_mode"),
)
# The other arguments that `from_pretrained` does not pass to the config or the constructor, in 4.57 to 5.27.
_LOADER_ONLY = (
    *("_commit_hash", "_fast_init", "_from_auto", "_from_pipeline", "adapter_name", "allow_all_kernels"),
    *("code_revision", "disable_mmap", "from_flax", "from_tf", "fusion_config", "gguf_file", "key_mapping", "mirror"),
    *("ignore_mismatched_sizes", "low_cpu_mem_usage", "offload_buffers", "offload_folder", "offload_state_dict"),
    *("resume_download", "state_dict", "tqdm_class", "trust_remote_code", "use_auth_token", "use_safetensors"),
    *("variant", "weights_only"),
)


def patch_from_pretrained(
    patcher: Patcher, switched_off: list[str], given: dict[str, Any], *, weights: bool, on_loaded: Method | None = None
) -> None:
    """Adds the name of each argument that it drops to `switched_off`, and its value to `given`.

    `on_loaded` gets each model, with the quantization that was dropped from it.
    """
    base = transformers.PreTrainedModel

    def note_attention(config: Any, kwargs: dict[str, Any]) -> None:
        if weightless.needs_kernels(
            kernel := str(kwargs.get("attn_implementation") or getattr(config, "_attn_implementation", ""))
        ):
            given["attn_implementation"] = kernel

    def from_pretrained(original: Method, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        given.update({name: kwargs[name] for name in _HARDWARE_ARGUMENTS if kwargs.get(name)})
        note_attention(kwargs.get("config"), kwargs)
        asked = dict(kwargs)
        dropped = {name: value for name in _HARDWARE_ARGUMENTS if (value := kwargs.pop(name, None))}
        switched_off.extend(dropped)
        _plain_attention(kwargs.get("config"), kwargs, switched_off)
        loaded = original(cls, *args, **kwargs) if weights else _without_weights(cls, dropped, *args, **kwargs)
        placing.note_loading(model := loaded[0] if isinstance(loaded, tuple) else loaded, asked)
        if on_loaded is not None:
            on_loaded(model, dropped.get("quantization_config", dropped))
        return loaded

    def from_config(original: Method, cls: Any, /, config: Any, **kwargs: Any) -> Any:
        note_attention(config, kwargs)
        _plain_attention(config, kwargs, switched_off)
        return original(cls, config, **kwargs)

    patcher.wrap(base, "from_pretrained", from_pretrained)
    patcher.wrap(base, "_from_config", from_config)
    patcher.wrap(transformers.BitsAndBytesConfig, "post_init", _without_bitsandbytes)
    patcher.wrap(base, "resize_token_embeddings", _resize)
    patcher.wrap(base, "load_adapter", partial(_if_weightless, _add_adapter))
    patcher.wrap(transformers.GenerationMixin, "generate", partial(_if_weightless, _return_prompt))
    owners: list[type] = [base]
    if importlib.util.find_spec("peft"):
        from peft import PeftModel

        owners.append(PeftModel)
        patcher.wrap(PeftModel, "load_adapter", partial(_if_weightless, _add_peft_adapter))
    for owner in owners:
        patcher.wrap(owner, "save_pretrained", partial(_if_weightless, lambda *args, **kwargs: None))


def _if_weightless(instead: Method, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    return (instead if not has_weights(args[0]) else original)(*args, **kwargs)


def _plain_attention(config: Any, kwargs: dict[str, Any], switched_off: list[str]) -> None:
    if weightless.needs_kernels(str(kwargs.get("attn_implementation"))):
        del kwargs["attn_implementation"]
        switched_off.append("attn_implementation")
    if weightless.needs_kernels(getattr(config, "_attn_implementation", None)):
        config._attn_implementation = None
        switched_off.append("attn_implementation")


def _without_bitsandbytes(original: Method, config: Any) -> None:
    with suppress(importlib.metadata.PackageNotFoundError):  # 4.57 asks for the version of bitsandbytes here.
        original(config)


def _without_weights(
    cls: Any, dropped: dict[str, Any], /, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Adds the checkpoint's own quantization to `dropped`."""
    source = pretrained_model_name_or_path
    hub = {name: value for name in _HUB if (value := kwargs.pop(name, None)) is not None}
    kwargs = {name: value for name, value in kwargs.items() if name not in _LOADER_ONLY}
    config, generation = kwargs.pop("config", None), kwargs.pop("generation_config", None)
    wants_info = kwargs.pop("output_loading_info", False)
    dtypes = kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None)
    attention = {name: kwargs.pop(name) for name in ("attn_implementation", "experts_implementation") if name in kwargs}

    adapter = (kwargs.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    if not adapter and source and importlib.util.find_spec("peft") and find_adapter_config_file(source, **hub):
        adapter, source = source, _adapter_config(source, hub).base_model_name_or_path
    if isinstance(config, transformers.PretrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, kwargs = cls.config_class.from_pretrained(config or source, return_unused_kwargs=True, **hub, **kwargs)
    config.name_or_path = source
    if saved := vars(config).pop("quantization_config", None):
        dropped["quantization_config"] = saved
    dtype = weightless.dtype_for(dtypes[0] or dtypes[1], config)

    def construct(config: Any, **options: Any) -> Any:
        if args:  # `_from_config` passes on no positional arguments.
            return cls(config, *args, **kwargs).to(dtype)
        return cls._from_config(config, dtype=dtype, **attention, **kwargs)

    model = weightless.model(SimpleNamespace(from_config=construct), config).eval()
    if generation is not None:
        model.generation_config = generation
    elif source and model.can_generate():
        with suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source, **hub)
    if adapter:
        _add_adapter(model, adapter, **hub)
    info: dict[str, list[str]] = {"missing_keys": [], "unexpected_keys": [], "mismatched_keys": [], "error_msgs": []}
    return (model, info) if wants_info else model


def _adapter_config(source: Any, options: dict[str, Any]) -> Any:
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(str(source), **{name: options[name] for name in _HUB if options.get(name)})
    config.inference_mode = not options.get("is_trainable", False)
    return config


def _add_adapter(model: Any, peft_model_id: Any = None, adapter_name: str | None = None, **options: Any) -> None:
    config = options.get("peft_config") or _adapter_config(peft_model_id, options)
    model.add_adapter(config, adapter_name)
    if not options.get("is_trainable", False):
        model.requires_grad_(False)


def _add_peft_adapter(model: Any, model_id: Any, adapter_name: str, is_trainable: bool = False, **options: Any) -> Any:
    if adapter_name not in model.peft_config:
        model.add_adapter(adapter_name, _adapter_config(model_id, {**options, "is_trainable": is_trainable}))
    if not is_trainable:
        model.eval()
    return _IncompatibleKeys([], [])


def _resize(
    original: Method, model: Any, new_num_tokens: Any = None, pad_to_multiple_of: Any = None, mean_resizing: bool = True
) -> Any:
    """Without weights there are no old rows to take the mean of."""
    return original(model, new_num_tokens, pad_to_multiple_of, mean_resizing and has_weights(model))


def _return_prompt(model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Replaces `generate` for a model without weights: returns the prompt with no new tokens."""
    ids = kwargs.get("input_ids", inputs)
    has_ids = isinstance(ids, torch.Tensor) and not ids.is_meta and not ids.is_floating_point()
    return ids if has_ids else torch.zeros((len(ids) if isinstance(ids, torch.Tensor) else 1, 1), dtype=torch.long)


def patch_device_moves(patcher: Patcher) -> None:
    """Keeps a script's models where they are, whichever device it asks for."""
    patcher.wrap(nn.Module, "to", _to)
    for name in ("cuda", "xpu"):
        patcher.wrap(nn.Module, name, _skip_move)
    patcher.wrap(nn.Module, "cpu", partial(_if_weightless, lambda model: model))
    if not torch.cuda.is_available():
        patcher.wrap(torch.Tensor, "to", _to)
        patcher.wrap(torch.Tensor, "cuda", _skip_move)
        patcher.wrap(torch.cuda, "current_device", lambda original: 0)
        patcher.wrap(torch.cuda, "set_device", lambda original, device: None)
        patcher.wrap(torch.cuda, "get_device_capability", lambda original, device=None: _FIRST_WITH_BF16)


def keep_batches_on_host(patcher: Patcher) -> None:
    """A loop moves its batches to a GPU, or to its model's device, which is the meta device here."""

    def to(original: Method, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if isinstance(device, str | torch.device) and torch.device(device).type == "meta":
            if isinstance(tensor, nn.Parameter):  # Another model is being built without weights.
                return original(tensor, *args, **kwargs)
            dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
            return original(tensor, dtype) if isinstance(dtype, torch.dtype) else tensor
        return _to(original, tensor, *args, **kwargs)

    patcher.wrap(torch.Tensor, "to", to)
    patcher.wrap(torch.Tensor, "cuda", _skip_move)


def _skip_move(original: Method, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    return subject


def _to(original: Method, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs.get("device")
    if not isinstance(device, str | int | torch.device):
        return original(subject, *args, **kwargs)
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    if kind == "meta" or (kind == "cpu" and not (isinstance(subject, nn.Module) and not has_weights(subject))):
        return original(subject, *args, **kwargs)
    dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
    return original(subject, dtype) if isinstance(dtype, torch.dtype) else subject
