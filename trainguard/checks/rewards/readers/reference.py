"""Compares the weights of a trainer's reference model with those of its policy."""

from typing import Any

import torch
from torch import nn

from trainguard.checks.rewards.facts import Reference
from trainguard.compat import models
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.torch_.tensors import has_values

_COMPARED_MATRICES, _COMPARED_VALUES = 8, 1024
_BFLOAT16_EPSILON = 2**-7


def read_reference(trainer: Any) -> Reference:
    policy, reference = trainer.model, trainer.ref_model
    is_quantized = any(
        getattr(models.without_adapters(each), "is_quantized", False) for each in (policy, reference or policy)
    )
    dtypes = {parameter.dtype for each in (policy, reference or policy) for parameter in each.parameters()}
    args = trainer.args
    is_full = dtypes == {torch.float32} and not (args.bf16 or args.fp16) and args.device.type == "cpu"
    precision: Any = "quantized" if is_quantized else "full" if is_full else "half"
    if getattr(args, "precompute_ref_log_probs", False) and reference is None:
        return Reference("stored", precision=precision)
    if reference is None:
        return Reference("adapter off" if any(adapter_configs(policy)) else "stored", precision=precision)
    weights, reference_weights = _by_name(policy), _by_name(reference)
    reference_ids = set(map(id, reference_weights.values()))
    return Reference(
        "model",
        shared=next((name for name, each in weights.items() if each.requires_grad and id(each) in reference_ids), None),
        differing=_first_difference(weights, reference_weights) if can_compare(trainer) and not is_quantized else None,
        names=(_source(policy), _source(reference)),
        precision=precision,
    )


def can_compare(trainer: Any) -> bool:
    both = trainer.model, trainer.ref_model
    return all(each is not None and models.has_weights(each) and not models.is_sharded(each) for each in both)


def is_noisy(trainer: Any) -> bool:
    """Whether two forward passes in training mode differ. A new adapter outputs zeros, so its dropout is ignored."""
    if getattr(trainer.args, "neftune_noise_alpha", None):
        return True
    for path, module in trainer.model.named_modules():
        rates = [value for name, value in vars(module).items() if name == "p" or "drop" in name or "jitter" in name]
        if "lora_dropout" not in path and any(type(rate) is float and rate > 0 for rate in rates):
            return True
    return False


def _by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name.replace(".base_layer", ""): each for name, each in models.without_adapters(model).named_parameters()}


def _source(model: nn.Module) -> str:
    return str(getattr(getattr(models.without_adapters(model), "config", None), "_name_or_path", "")).rstrip("/")


def _first_difference(policy: dict[str, nn.Parameter], reference: dict[str, nn.Parameter]) -> str | None:
    names = [name for name, each in policy.items() if each.ndim > 1 and name in reference]
    for name in names[:: max(len(names) // _COMPARED_MATRICES, 1)]:
        pair = policy[name], reference[name]
        if all(map(has_values, pair)):
            first, second = (each.detach().flatten()[:_COMPARED_VALUES].cpu().float() for each in pair)
            size = min(len(first), len(second))
            if not torch.allclose(first[:size], second[:size], _BFLOAT16_EPSILON, 1e-6, equal_nan=True):
                return name
    return None
