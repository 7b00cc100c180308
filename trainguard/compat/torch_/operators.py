"""The dispatcher's and fake tensors' private parts, as of torch 2.6 to 2.13."""

import logging
import warnings
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

_BUILT_IN = ("aten", "prims", "prim", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "profiler")


def library_operator(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any | None:
    """The overload that is being called, if it comes from a library and has a fake or meta kernel."""
    if isinstance(func, OpOverloadPacket):
        name = func._qualified_op_name
        if name.partition("::")[0] in _BUILT_IN:
            return None
        try:
            func = getattr(func, torch._C._jit_resolve_packet(name, *args, **kwargs))
        except RuntimeError:
            return None
    if (
        not isinstance(func, OpOverload)
        or func.namespace in _BUILT_IN
        or not torch._C._dispatch_has_kernel(func.name())
    ):
        return None
    # A composite operator has no declaration of its own: on fake tensors its real code would run.
    if _has_kernel(func, "CompositeImplicitAutograd") or not _has_kernel(func, "Meta"):
        return None
    custom = torch._library.custom_ops._maybe_get_opdef(func)
    return None if custom is not None and custom._abstract_fn is None else func


def runs_on(operator: Any, device: torch.device) -> bool:
    return _has_kernel(operator, device.type.upper()) or _has_kernel(operator, "CompositeExplicitAutograd")


def tensor_leaves(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def declared_shapes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int | None, ...]]:
    """What the fake kernel says of each output. A size that depends on the data is None."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It imports sympy, which most runs do not need.

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False, allow_non_fake_inputs=True)
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with torch._C.DisableTorchFunction(), torch.no_grad(), warnings.catch_warnings(action="ignore"), mode:
            args, kwargs = tree_map_only(torch.Tensor, blank, (args, kwargs))
            outputs = tensor_leaves(operator(*args, **kwargs))
            return [tuple(size if isinstance(size, int) else None for size in output.shape) for output in outputs]
    finally:
        logger.disabled = was_disabled


def _has_kernel(operator: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))
