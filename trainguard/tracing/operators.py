"""Holds a pass's linear layers, library operators and DTensors against the shapes that they claim."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainguard.compat.models import is_dtensor
from trainguard.compat.torch_ import operators
from trainguard.compat.torch_.tensor_parallel import shard_shapes
from trainguard.compat.torch_.tensors import has_values
from trainguard.facts.layout import DeclaredShape, LinearCall, UncheckedOperator
from trainguard.inspection.randomness import randomness_kept
from trainguard.inspection.source import caller, causes, describe, running_modules

_PRODUCTS = frozenset({"linear", "matmul", "__matmul__", "mm", "bmm", "addmm"})


class ValuesNeeded(RuntimeError):
    """Ends a pass on fake weights, so that it is run again on the real ones."""


class OperatorTrace(TorchFunctionMode):
    """Each operator runs once, as it would untraced. Only its fake kernel is called besides."""

    def __init__(
        self, paths: Mapping[nn.Module, str], emit: Callable[[Any], Any], failed: Callable[[Exception], Any]
    ) -> None:
        super().__init__()
        self._paths, self._emit, self._failed = paths, emit, failed
        self._seen: set[Any] = set()
        self._refused: tuple[BaseException, LinearCall] | None = None
        # A pass on the side must not enter an operator that may be a collective.
        self._may_rerun = not (dist.is_available() and dist.is_initialized()) and not any(
            parameter is not None and parameter.is_meta for module in paths for parameter in module._parameters.values()
        )
        self.misdeclared = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _PRODUCTS:
            self._tell(self._shard_facts, (*args, *kwargs.values()))
        if func is functional.linear:
            return self._linear(args, kwargs)
        if (operator := self._contained(operators.library_operator, func, args, kwargs)) is not None:
            return self._library(operator, func, args, kwargs)
        return func(*args, **kwargs)

    def behind(self, error: BaseException) -> LinearCall | None:
        """The linear layer that this exception comes from. One that the model caught itself is no fault."""
        if self._refused and any(cause is self._refused[0] for cause in causes(error)):
            return self._refused[1]
        return None

    def _contained(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self._failed(error)
            return None

    def _tell(self, observe: Callable[..., list[Any]], *args: Any) -> None:
        for fact in self._contained(observe, *args) or ():
            self.misdeclared |= isinstance(fact, DeclaredShape)
            self._emit(fact)

    def _is_new(self, *key: Any) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _linear(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        try:
            result = functional.linear(*args, **kwargs)
        except RuntimeError as error:
            if (call := self._contained(self._call, given)) and not _fits(call):
                self._refused = (error, call)
            raise
        bias = given.get("bias")
        odd = bias is not None and not result.is_nested and (bias.ndim != 1 or bias.shape != result.shape[-1:])
        if odd and (call := self._contained(self._call, given)):
            self._emit(replace(call, ran=True))
        return result

    def _call(self, given: dict[str, Any]) -> LinearCall | None:
        if given["input"].is_nested:
            return None
        shapes = {name: tuple(map(int, tensor.shape)) for name, tensor in given.items() if tensor is not None}
        module = next((self._paths[m] for m in running_modules() if m in self._paths), None)
        return LinearCall(shapes["input"], shapes["weight"], shapes.get("bias"), module=module, location=caller())

    def _shard_facts(self, values: Any) -> list[DeclaredShape]:
        facts = []
        for tensor in filter(is_dtensor, values):
            if (shapes := shard_shapes(tensor)) is not None and shapes[0] != shapes[1]:
                placements = ", ".join(map(repr, tensor.placements))
                claim = f"the DTensor's metadata (global shape {tuple(tensor.shape)}, {placements})"
                facts.append(DeclaredShape("this rank's shard", claim, *shapes, caller()))
        return facts

    def _library(self, operator: Any, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tensors = operator.name(), operators.tensor_leaves((args, kwargs))
        self._tell(self._shard_facts, tensors)
        reason = None
        if any(tensor.is_nested or tensor.layout != torch.strided or is_dtensor(tensor) for tensor in tensors):
            reason = "its arguments are not plain dense tensors"
        elif not all(map(has_values, tensors)):
            if self._may_rerun and operators.runs_on(operator, tensors[0].device):
                raise ValuesNeeded(f"{name} cannot be checked on fake tensors")
            reason = "it ran on fake tensors only, so its real output is unknown"
        options = [value for value in (*args, *kwargs.values()) if isinstance(value, int | str)]
        if reason is None and not self._is_new(name, *(tuple(tensor.shape) for tensor in tensors), *options):
            return func(*args, **kwargs)
        if reason is None:
            try:
                with randomness_kept():
                    declared = operators.declared_shapes(operator, args, kwargs)
            except Exception as error:
                reason = f"its fake kernel raised {describe(error)}"
        result = func(*args, **kwargs)
        if reason is None:
            self._tell(_mismatches, name, declared, result)
        elif self._is_new(name):
            self._emit(UncheckedOperator(name, reason))
        return result


def _mismatches(name: str, declared: list[tuple[int | None, ...]], result: Any) -> list[Any]:
    actual = [tuple(tensor.shape) for tensor in operators.tensor_leaves(result)]
    if len(actual) != len(declared):
        return [UncheckedOperator(name, f"its fake kernel gives {len(declared)} tensors, and it gives {len(actual)}")]
    facts = []
    for index, (claimed, real) in enumerate(zip(declared, actual, strict=True)):
        if len(claimed) != len(real) or any(
            size not in (None, other) for size, other in zip(claimed, real, strict=True)
        ):
            output = name if len(actual) == 1 else f"{name} (output {index})"
            facts.append(DeclaredShape(output, "its fake kernel", claimed, real, caller()))
    return facts


def _fits(call: LinearCall) -> bool:
    """Whether `F.linear` accepts these shapes, so that something else made it fail."""
    if len(call.weight) not in (1, 2) or call.input[-1:] != call.weight[-1:]:
        return False
    if call.bias is None:
        return True
    output = (*call.input[:-1], *call.weight[:-1])
    pairs = zip(reversed(call.bias), reversed(output), strict=False)
    return len(call.weight) == 2 and len(call.bias) <= len(output) and all(size in (1, other) for size, other in pairs)
