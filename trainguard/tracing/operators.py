"""Checks the shapes of a pass's linear layers, `torch.library` operators and DTensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainguard.checks.layout.facts.shapes import DeclaredShape, LinearCall, UncheckedOperator
from trainguard.compat.models import is_dtensor
from trainguard.compat.torch_ import operators
from trainguard.compat.torch_.tensor_parallel import shard_shapes
from trainguard.compat.torch_.tensors import has_values, tensors_in
from trainguard.inspection.source import caller, is_installed
from trainguard.isolation.confinement import Refused
from trainguard.isolation.dry_run import DryRun, Unavailable, user_code
from trainguard.tracing.mode import Call, ModelListener

_PRODUCTS = frozenset({"linear", "matmul", "__matmul__", "mm", "bmm", "addmm"})


@dataclass
class _Invocation:
    operator: Any
    outline: Any
    location: str | None
    shapes: list[tuple[int, ...]] | None = None


class OperatorTrace(ModelListener):
    """With `needs_values`, an operator that gets fake tensors ends the dry run, which is repeated on real weights."""

    def __init__(self, paths: Mapping[nn.Module, str], emit: Callable[[Any], Any], *, needs_values: bool) -> None:
        super().__init__(paths)
        self._emit, self._needs_values = emit, needs_values
        self._invocations: dict[Any, _Invocation] = {}
        self._running: _Invocation | None = None
        self.misdeclared = False

    def before(self, call: Call) -> None:
        operator = operators.library_operator(call.function, call.args, call.kwargs)
        if operator is None and call.name not in _PRODUCTS:
            return
        tensors = tensors_in((call.args, call.kwargs))
        for tensor in filter(is_dtensor, tensors):
            self._check_shard(tensor)
        if operator is None:
            return
        name, of_library = operator.name(), _is_of_library(operator, caller(past_kernels=False))
        if any(tensor.is_nested or tensor.layout != torch.strided or is_dtensor(tensor) for tensor in tensors):
            self._emit(UncheckedOperator(name, "its arguments are not plain dense tensors", of_library))
        elif not all(map(has_values, tensors)):
            if self._needs_values and operators.runs_on(operator, tensors[0].device):
                raise Refused(f"{name} cannot be checked on fake tensors")
            self._emit(
                UncheckedOperator(name, "it ran on fake tensors only, so its real output is unknown", of_library)
            )
        else:
            options = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, int | str)]
            if (key := (name, *(tuple(tensor.shape) for tensor in tensors), *options)) not in self._invocations:
                outline = operators.outline((call.args, call.kwargs))
                self._running = self._invocations[key] = _Invocation(operator, outline, caller())

    def after(self, call: Call) -> None:
        if self._running is not None:
            self._running.shapes, self._running = [tuple(t.shape) for t in tensors_in(call.result)], None
        elif call.function is functional.linear and (linear := self._linear(call, only_unusual_bias=True)):
            self._emit(replace(linear, ran=True))

    def failed(self, call: Call, error: Exception) -> None:
        self._running = None
        if call.function is functional.linear and (linear := self._linear(call)) and not _fits(linear):
            self._failure = error, linear

    def check_declarations(self) -> None:
        """Call the fake kernels of the operators that ran. They may have side effects, so this uses a dry run."""
        ran = [invocation for invocation in self._invocations.values() if invocation.shapes is not None]
        self._invocations.clear()
        try:
            facts = DryRun().run(lambda: [fact for each in ran for fact in _declarations(each)]) if ran else []
        except Unavailable as reason:
            facts = [
                UncheckedOperator(each.operator.name(), str(reason), _is_of_library(each.operator, each.location))
                for each in ran
            ]
        for fact in facts:
            self._emit(fact)

    def _linear(self, call: Call, *, only_unusual_bias: bool = False) -> LinearCall | None:
        given = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs
        if given["input"].is_nested or (only_unusual_bias and given.get("bias") is None):
            return None
        shapes: dict[str, Any] = {
            name: tuple(map(int, tensor.shape)) for name, tensor in given.items() if tensor is not None
        }
        if only_unusual_bias and shapes["bias"] == shapes["weight"][:1]:
            return None
        return LinearCall(**shapes, module=self.running_path(), location=caller())

    def _check_shard(self, tensor: Any) -> None:
        if (shapes := shard_shapes(tensor)) is not None and shapes[0] != shapes[1]:
            placements = ", ".join(map(repr, tensor.placements))
            declared_by = f"the DTensor's metadata (global shape {tuple(tensor.shape)}, {placements})"
            self.misdeclared = True
            self._emit(DeclaredShape("this rank's shard", declared_by, *shapes, caller()))


def _is_of_library(operator: Any, called_at: str | None) -> bool:
    return is_installed(operators.declared_at(operator) or called_at)


def _declarations(invocation: _Invocation) -> list[Any]:
    name, actual, location = invocation.operator.name(), invocation.shapes or [], invocation.location
    of_library = _is_of_library(invocation.operator, location)
    try:
        with user_code():
            declared = operators.declared_shapes(invocation.operator, invocation.outline)
    except Unavailable as error:
        return [UncheckedOperator(name, f"its fake kernel raised {error}", of_library)]
    if len(actual) != len(declared):
        reason = f"its fake kernel returns {len(declared)} tensors, but the operator returns {len(actual)}"
        return [UncheckedOperator(name, reason, of_library)]
    outputs = [name] if len(actual) == 1 else [f"{name} (output {index})" for index in range(len(actual))]
    return [
        DeclaredShape(output, "its fake kernel", expected, real, location, "compiled code", of_library)
        for output, expected, real in zip(outputs, declared, actual, strict=True)
    ]


def _fits(call: LinearCall) -> bool:
    """Whether `F.linear` accepts these shapes, so that something else made it fail."""
    if len(call.weight) not in (1, 2) or call.input[-1:] != call.weight[-1:]:
        return False
    if call.bias is None:
        return True
    output = (*call.input[:-1], *call.weight[:-1])
    pairs = zip(reversed(call.bias), reversed(output), strict=False)
    return len(call.weight) == 2 and len(call.bias) <= len(output) and all(size in (1, other) for size, other in pairs)
