"""The dispatcher's and fake tensors' private parts, as of torch 2.6 to 2.13."""

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from trainguard.compat.torch_.tensors import FakeTensorMode, tensors_in, tree_map_only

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


def declared_at(operator: Any) -> str | None:
    """The file of its fake kernel. None for a meta kernel, whose source location is not recorded."""
    if (custom := torch._library.custom_ops._maybe_get_opdef(operator)) is not None:
        return getattr(getattr(custom._abstract_fn, "__code__", None), "co_filename", None)
    kernel = torch._library.simple_registry.singleton.find(operator.name()).fake_impl.kernel
    return None if kernel is None else kernel.source


def runs_on(operator: Any, device: torch.device) -> bool:
    return _has_kernel(operator, device.type.upper()) or _has_kernel(operator, "CompositeExplicitAutograd")


def outline(arguments: Any) -> Any:
    """The arguments with a meta tensor in each tensor's place."""
    return tree_map_only(torch.Tensor, lambda tensor: _blank(tensor, "meta"), arguments)


def declared_shapes(operator: Any, arguments: Any) -> list[tuple[int | None, ...]]:
    """The output shapes that the fake kernel gives for an `outline`. A data-dependent size is None."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It imports sympy, which most runs do not need.

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False, allow_non_fake_inputs=True)
    with torch._C.DisableTorchFunction(), torch.no_grad(), mode:
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: _blank(tensor, "cpu"), arguments)
        outputs = tensors_in(operator(*args, **kwargs))
        return [tuple(size if isinstance(size, int) else None for size in output.shape) for output in outputs]


def _blank(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _has_kernel(operator: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))
