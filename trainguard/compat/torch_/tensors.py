"""Private parts of torch, as of 2.6 to 2.13."""

import logging
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._mode_utils import no_dispatch as without_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only", "without_dispatch"]

_CPU = torch.device("cpu")
SWITCHES_COMPILER = "_maybe_set_eval_frame"
"""A compiled function calls this as it begins, with the compiler's callback, and again as it returns."""


def compiler_module() -> ModuleType | None:
    """The module that has `SWITCHES_COMPILER`, if the program has loaded the compiler."""
    return sys.modules.get("torch._dynamo.eval_frame")


def wrapper_tensor(kind: Any, shape: Any, strides: Any, dtype: torch.dtype) -> Any:
    """A tensor without memory, of a subclass that handles all operators itself."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=_CPU)


def version(tensor: torch.Tensor) -> int:
    """A counter of in-place writes, shared with all the tensor's views."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor with memory of its own: not fake, nested, sparse, sharded or inside `vmap`."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested or value.is_meta:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(value)


def tensors_in(value: Any, depth: int = 8) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and mappings. The depth is limited, as a container may contain itself."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts if depth for tensor in tensors_in(part, depth - 1)]


def leave_mode(mode: TorchFunctionMode) -> bool:
    """Remove a mode even if others were entered after it. False if this thread is not in it."""
    stack = _get_current_function_mode_stack()
    for _ in stack:
        _pop_mode()
    for other in stack:
        if other is not mode:
            _push_mode(other)
    return mode in stack


def forbid_fake_data_pointers() -> None:
    """Permanent, for a forked child. A fake tensor's address would be 0, and a native kernel would write there."""
    import torch._functorch.config

    torch._functorch.config.fake_tensor_allow_unsafe_data_ptr_access = False
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # It logs each exception with a traceback.
