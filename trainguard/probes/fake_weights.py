"""Weights that have shapes and strides but no memory. They are only ever put into a model in a dry run."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from trainguard.compat.models import full_shape
from trainguard.compat.torch_.tensors import FakeTensorMode, TorchDispatchMode, has_values, tensors_in, tree_leaves
from trainguard.inspection.source import causes
from trainguard.isolation.dry_run import internal_code

MAX_UNFOLDED_LAYERS = 8
_ABOUT_FAKES = re.compile("fake|not supported for tensor subclasses", re.IGNORECASE)
_MIN_LARGE_DIMENSION = 2048
MAX_REAL_ELEMENTS = 1 << 22
"""With fake weights, a result of more elements is fake too."""


@contextmanager
def fake_weights(model: nn.Module) -> Iterator[None]:
    """Everything else stays real, so ids, masks and positions keep their values up to the embeddings and the loss."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if not (isinstance(tensor, nn.Parameter) or tensor.is_meta):
            return tensor
        shape, strides, dtype = full_shape(tensor), tensor.stride(), tensor.dtype
        is_whole = shape == tensor.shape
        with mode:
            if is_whole:
                empty = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            else:
                empty = torch.empty(shape, dtype=dtype, device="cpu")
            return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

    replaced = replace_tensors(model, fake)  # noqa: F841 (a child must not free an accelerator's memory)
    with _FakeWhenLarge(mode):
        yield


def replace_tensors(model: nn.Module, replacement: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
    """Replace all parameters and buffers, keeping tied ones tied. Returns the old tensors."""
    done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    containers: list[Any] = [
        container for module in model.modules() for container in (module._parameters, module._buffers)
    ]
    for container in containers:
        for name, tensor in container.items():
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                if id(tensor) not in done:
                    done[id(tensor)] = tensor, replacement(tensor)
                container[name] = done[id(tensor)][1]
    return [old for old, _ in done.values()]


def needs_values(error: BaseException) -> bool:
    """Whether the exception comes from a limitation of fake tensors, and says nothing about the model."""
    return any(
        type(cause).__module__.startswith(("torch._subclasses", "torch.fx")) or _ABOUT_FAKES.search(str(cause))
        for cause in causes(error)
    )


class _FakeWhenLarge(TorchDispatchMode):
    """Makes large results fake. An attention mask, for example, is built from real positions and is quadratic."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.index.Tensor and not has_values(args[0]):
            args = args[0], _without_masks(args[1])
        if _may_be_large(func, args, kwargs):
            with suppress(Exception), self._mode:  # The operator may need values, and then it gets them.
                result = func(*args, **kwargs)
                if any(tensor.numel() > MAX_REAL_ELEMENTS for tensor in tensors_in(result)):
                    return result
        return func(*args, **kwargs)


@internal_code
def _without_masks(indices: Any) -> list[torch.Tensor | None]:
    """Turn boolean masks into indices. A fake tensor treats a real mask as fake, and then cannot size its result."""
    plain: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype is torch.bool and index.ndim and has_values(index)
        plain += index.nonzero().unbind(1) if is_mask else [index]
    return plain


@internal_code
def _may_be_large(func: Any, args: Any, kwargs: Any) -> bool:
    leaves = tree_leaves((args, kwargs))
    tensors = tensors_in(leaves)
    if func._schema.is_mutable or not all(map(has_values, tensors)):
        return False
    sizes = [size for tensor in tensors for size in tensor.shape] + [n for n in leaves if type(n) is int]
    return any(size >= _MIN_LARGE_DIMENSION for size in sizes)


def fold_repeated_layers(module: nn.Module) -> None:
    """Run identical layers only once for each input shape, so that a deep model is as fast as a shallow one."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > MAX_UNFOLDED_LAYERS:
        representatives: dict[Hashable, nn.Module] = {}
        for name, layer in list(module._modules.items())[1:-1]:
            if layer is not None and layer._modules and (structure := _structure(layer)) is not None:
                module._modules[name] = representatives.setdefault(structure, layer)
        for layer in representatives.values():
            vars(layer)["forward"] = _cached_by_shape(layer.forward)
    for child in module.children():
        fold_repeated_layers(child)


def _structure(layer: nn.Module) -> Hashable | None:
    """None for a layer that contains an embedding, because every lookup has to be traced."""
    parts = []
    for part in layer.modules():
        if isinstance(part, nn.Embedding):
            return None
        switches = [(key, value) for key, value in vars(part).items() if value is None or type(value) in (bool, str)]
        weights = [(weight.shape, weight.requires_grad) for weight in part._parameters.values() if weight is not None]
        parts.append((type(part), *switches, *weights))
    return tuple(parts)


def _cached_by_shape(forward: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[Hashable, Any] = {}

    def cached(*args: Any, **kwargs: Any) -> Any:
        if (shapes := _shapes_of(args, kwargs)) not in results:
            results[shapes] = forward(*args, **kwargs)
        return results[shapes]

    return cached


@internal_code
def _shapes_of(*arguments: Any) -> Hashable:
    return tuple((tensor.shape, tensor.stride(), tensor.requires_grad) for tensor in tensors_in(arguments))
