"""Verifies attention reshapes on every step, by noticing when a module's input has a layout not yet traced."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn

from trainguard.compat.torch_.hooks import Hook
from trainguard.findings import Coverage
from trainguard.tracing.views import ViewTrace

_HEAD_COUNTS = {"num_heads", "n_head", "n_heads", "heads", "num_attention_heads", "head_dim", "num_key_value_groups"}


def declared_attention(model: nn.Module) -> list[nn.Module]:
    """The innermost modules that have heads and weights. A trace finds the others by what they compute."""
    found: list[nn.Module] = []

    def search(module: nn.Module) -> bool:
        below = [search(child) for child in module.children()]
        if not any(below) and _HEAD_COUNTS & vars(module).keys() and any(p.ndim != 1 for p in module.parameters()):
            found.append(module)
            return True
        return any(below)

    search(model)
    return found


class AttentionWatch:
    def __init__(self, model: nn.Module, coverage: Coverage, on_new_layout: Callable[[], None]) -> None:
        self._coverage = coverage
        self._on_new_layout = on_new_layout
        self._reshapes: dict[nn.Module, int] = dict.fromkeys(declared_attention(model), 0)
        self._verified: set[Hashable] = set()
        self._handles: dict[nn.Module, Any] | None = None
        self._pending: list[Hashable] = []
        self.active = False
        """Off outside the forward pass, which gradient checkpointing repeats."""

    def install(self) -> None:
        self._handles = self._handles or {}
        for module in self._reshapes.keys() - self._handles.keys():
            self._handles[module] = module.register_forward_pre_hook(Hook(self._before), with_kwargs=True)

    def remove(self) -> None:
        for handle in (self._handles or {}).values():
            handle.remove()
        self._handles = None

    def learn(self, trace: ViewTrace, known: Iterable[nn.Module]) -> None:
        """A traced pass has ended well."""
        self._verified.update(self._pending)
        self._pending.clear()
        for module in {*self._reshapes, *(trace.attending & set(known))}:
            if count := trace.reshapes[module]:
                self._coverage.attention_reshapes += count
                self._reshapes[module] = count
            self._reshapes.setdefault(module, 0)
        if self._handles is not None:
            self.install()

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.active:
            return
        # Sizes are left out, or dynamic padding would make every step new.
        signature: Hashable = module
        for value in args or kwargs.values():
            if isinstance(value, torch.Tensor) and not value.is_nested:
                shape = value.shape
                ones = 1 in shape and tuple(size == 1 for size in shape)
                signature = (module, len(shape), ones, value.is_contiguous() or _stride_order(value))
                break
        if signature not in self._verified:
            self._pending.append(signature)
            self._on_new_layout()
        elif not self._pending:
            self._coverage.attention_reshapes += self._reshapes.get(module, 0)


def _stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=tensor.stride))
