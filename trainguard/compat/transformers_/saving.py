"""What a Trainer writes when it saves. Needed while it offers no dry run (transformers 5.27, peft 0.22)."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, __version__, modeling_utils
from transformers.trainer_callback import ExportableState

from trainguard.checks.run.facts.saving import SavePart
from trainguard.compat.models import is_dtensor, is_sharded, unwrapped
from trainguard.compat.ownership import user_method
from trainguard.compat.shards import full_size, is_flattened
from trainguard.compat.torch_.devices import address

Writer = Callable[[str], Any]
# Since 5.0, loading does not tie two saved matrices that differ.
LOADING_KEEPS_BOTH = int(__version__.split(".")[0]) >= 5
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def custom_model_saving(trainer: Any) -> Any | None:
    return user_method(trainer, "_save", "save_model") or user_method(unwrapped(trainer.model), "save_pretrained")


def custom_checkpointing(trainer: Any) -> Any | None:
    return user_method(trainer, "_save_checkpoint", "_save_optimizer_and_scheduler")


def checkpoint_folder(trainer: Any) -> Path:
    run_folder = trainer._get_output_dir(trial=getattr(trainer, "_trial", None))
    return Path(run_folder, f"checkpoint-{trainer.state.global_step}")


def saved_adapters(model: Any) -> dict[str, Any]:
    """The configs by name, if saving this model writes only its adapters."""
    is_peft = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    return dict(getattr(model, "peft_config", {})) if is_peft or getattr(model, "_hf_peft_config_loaded", False) else {}


def model_writers(trainer: Any) -> Iterator[tuple[SavePart, str, Writer, Any]]:
    """What `save_model` writes: each part, where it lives, a function that writes it, and the code that it runs."""
    model = unwrapped(trainer.model)
    parts: list[tuple[SavePart, str, Any]] = []
    for name, config in (adapters := saved_adapters(model)).items():
        parts.append(("adapter config", f"model.peft_config[{name!r}]", config))
    if isinstance(model, PreTrainedModel):
        if not adapters:
            parts.append(("config", "model.config", model.config))
        if model.can_generate() and model.generation_config is not None:
            parts.append(("generation config", "model.generation_config", model.generation_config))
    if (processor := trainer.processing_class) is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        parts.append(("tokenizer", "processing_class", processor))
    for part, location, saved in parts:
        yield part, location, partial(_save, saved), getattr(saved, "save_pretrained", None)
    yield "arguments", "args", lambda _: torch.save(trainer.args, io.BytesIO()), None
    if has_known_weights(trainer):
        yield "weights", "model.state_dict()", lambda _: _check_weights(trainer), model.state_dict


class Unsavable(Exception):
    """safetensors will refuse the state dict."""


def _save(part: Any, folder: str) -> None:
    part.save_pretrained(folder)


def checkpoint_writers(trainer: Any, *, live: bool) -> Iterator[tuple[SavePart, str, Writer, Any]]:
    """What a checkpoint holds besides the model and the optimizer's tensors."""

    def write_state(folder: str) -> None:
        for callback in trainer.callback_handler.callbacks if live else ():
            name = type(callback).__name__
            if isinstance(callback, ExportableState) and name not in trainer.state.stateful_callbacks:
                raise KeyError(f"{name} is stateful, and the resumed checkpoint was written without it")
        trainer.state.save_to_json(str(Path(folder, "trainer_state.json")))

    yield "state", "state.stateful_callbacks", write_state, None
    if trainer.lr_scheduler is not None and not (trainer.args.save_only_model or trainer.is_deepspeed_enabled):
        state_of = trainer.lr_scheduler.state_dict
        yield "scheduler", "lr_scheduler", lambda _: torch.save(state_of(), io.BytesIO()), state_of


def has_local_weights(trainer: Any) -> bool:
    """Whether the state dict can be had without a collective, and is what gets saved."""
    return not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or is_sharded(trainer.model))


def has_known_weights(trainer: Any) -> bool:
    """Whether the parameters show what the gathered state dict will be like."""
    gathers = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    return not is_flattened(trainer.model) if gathers else not is_sharded(trainer.model)


def saves_model(trainer: Any) -> bool:
    """With a sharded state dict, FSDP's `save_model` writes nothing."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None) if trainer.is_fsdp_enabled else None
    return plugin is None or "FULL_STATE_DICT" in str(plugin.state_dict_type)


def _state_of(model: Any) -> dict[str, Any]:
    """The hooks of a sharded model's `state_dict` may use the device."""
    if not is_sharded(model):
        return dict(model.state_dict(keep_vars=True))
    state: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        module._save_to_state_dict(state, f"{path}." if path else "", True)
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):  # ZeRO-3 gathers nothing but tensors.
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return state


def _check_weights(trainer: Any) -> None:
    model = unwrapped(trainer.model)
    if saved_adapters(model) or not getattr(trainer.args, "save_safetensors", True):
        return
    pretrained = isinstance(model, PreTrainedModel)
    declared = modeling_utils._get_tied_weight_keys(model) if pretrained else []
    groups = defaultdict(list)
    is_copied = not has_local_weights(trainer)  # Gathering copies each tensor. Only ZeRO-3 keeps parameters shared.
    for name, tensor in _state_of(model).items():
        if pretrained and name in never_saved(model):
            continue
        if not isinstance(tensor, torch.Tensor):
            if not pretrained:
                raise Unsavable(f"{name} is a {type(tensor).__name__}, not a tensor")
        elif not pretrained and (tensor.layout != torch.strided or not tensor.is_contiguous()):
            raise Unsavable(f"{name} is not contiguous")
        elif is_copied and not hasattr(tensor, "ds_id"):
            continue
        elif full_size(tensor) and not any(re.search(pattern, name) for pattern in declared):
            groups[memory_of(tensor)].append(name)
    if shared := next((names for names in groups.values() if len(names) > 1), None):
        raise Unsavable(f"{' and '.join(shared[:4])} share memory")


def never_saved(model: Any) -> Any:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def memory_of(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are tied."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or is_dtensor(tensor) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, address(tensor), tensor.numel()


def stored_name(name: str, adapters: dict[str, Any]) -> str:
    """A tensor's name without the parts that wrappers add, and that saving may drop."""
    dropped = _WRAPPERS | ({"modules_to_save", *adapters} if adapters else set())
    name = ".".join(part for part in name.split(".") if part not in dropped)
    return name.removeprefix("base_model.model.") if adapters else name


def is_condensed(name: str, adapters: dict[str, Any]) -> bool:
    """Whether PEFT stores something smaller in this tensor's place: a prompt, or what is left after pruning."""
    return any(
        (config.is_prompt_learning and name.startswith("prompt_encoder."))
        or (getattr(config, "save_only_topk_weights", False) and "vblora_logits" in name)
        or (getattr(config, "target_r", None) is not None and "lora_" in name)
        for config in adapters.values()
    )


def declares_tie(model: Any, head_path: str) -> bool:
    """Whether the head is declared to share the embedding's matrix."""
    if not isinstance(model, PreTrainedModel):
        return False
    text_config = model.config.get_text_config(decoder=True)
    if (keys := getattr(model, "all_tied_weights_keys", None)) is None:  # Transformers 4.57.
        return bool(getattr(text_config, "tie_word_embeddings", False))
    flag = getattr(model.config, "tie_word_embeddings", getattr(text_config, "tie_word_embeddings", False))
    return bool(flag) and f"{head_path}.weight" in keys
