"""Turns an exception from a compiled kernel, or from loading its library, into a fact."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from trainguard.checks.layout.facts.kernels import KernelArgument, KernelCall, KernelRejection, LoadFailure
from trainguard.compat.models import is_out_of_memory
from trainguard.compat.torch_.extensions import kernel_name, library_of, parameter_names
from trainguard.compat.torch_.tensors import has_values
from trainguard.inspection.source import causes, raised_at
from trainguard.tracing.failed_call import UNKNOWN, failed_call

_MISSING_SYMBOL = re.compile(r"(?:undefined symbol|[Ss]ymbol not found(?: in flat namespace)?):? '?(\w+)")
_TORCH_SYMBOL = re.compile(r"_?(_Z[A-Z]*(2at|3c10|4c10d|5torch|6caffe2)\d|aoti_torch_|THP[A-Z])|\w*N(2at|3c10)\d")
_LIBRARY = re.compile(r"dlopen\((.+?), \w+\)|([^:\n]+): undefined symbol")
_ABOUT_LAYOUT = re.compile(
    r"\bdim|\b\d-?d\b|rank|shape|size|length|stride|contiguous|dtype|scalar.type|device|(cuda|cpu) tensor",
    re.IGNORECASE,
)
_ATTACHED_FAULT = "_trainguard_refusal"


def call_facts(kernel: Any, values: Iterable[tuple[str, Any, bool]], location: str | None) -> KernelCall:
    """`values` holds each argument's name, its value, and whether the name is a declared one."""
    arguments = []
    for name, value, declared in values:
        if value is UNKNOWN or (isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided)):
            arguments.append(KernelArgument(name, declared=declared))
        elif isinstance(value, torch.Tensor):
            kind = str(value.dtype).removeprefix("torch."), str(value.device)
            arguments.append(
                KernelArgument(name, tuple(value.shape), value.stride(), *kind, value.is_contiguous(), declared)
            )
    return KernelCall(kernel_name(kernel), tuple(arguments), location, library_of(kernel), str(torch.__version__))


def rejection(error: BaseException, call: KernelCall) -> KernelRejection | None:
    """The fact, if a compiled kernel raised this exception about the layout of its arguments."""
    complaint = str(error).strip().partition("\n")[0][:400]
    if is_out_of_memory(error) or re.search(r"\b(CUDA|HIP) error", complaint):
        return None  # A device reports its faults late, from whichever kernel comes next.
    return (
        KernelRejection(call, complaint)
        if call.library and call.arguments and _ABOUT_LAYOUT.search(complaint)
        else None
    )


def attach_fault(error: BaseException, fact: KernelRejection | None) -> None:
    """Store the result of `kernel_fault` on the exception. None means that it has already been reported."""
    vars(error)[_ATTACHED_FAULT] = fact


def was_reported(error: BaseException) -> bool:
    return vars(error).get(_ATTACHED_FAULT, False) is None


def kernel_fault(error: BaseException) -> KernelRejection | LoadFailure | None:
    """What the exception says about a compiled extension, if anything."""
    if _ATTACHED_FAULT in vars(error):
        return vars(error)[_ATTACHED_FAULT]
    if fact := load_failure(error):
        return fact
    if (failed := failed_call(error)) is None or library_of(failed.callee) is None:
        return None
    names = parameter_names(failed.callee)
    values = [
        (names[at] if at < len(names) else text, value, at < len(names))
        for at, (text, value) in enumerate(failed.positional)
    ]
    values += [(name, value, True) for name, value in failed.keywords.items()]
    if not all(has_values(value) for _, value, _ in values if isinstance(value, torch.Tensor)):
        return None
    return rejection(error, call_facts(failed.callee, values, failed.location))


def load_failure(error: BaseException) -> LoadFailure | None:
    """The fact, if the exception comes from a library that needs a symbol of another torch."""
    for cause in causes(error):
        if not isinstance(cause, ImportError | OSError):
            if cause.__cause__ is None:
                return None  # A failed import that was handled is not the cause of a later exception.
        elif (symbol := _MISSING_SYMBOL.search(str(cause))) and _TORCH_SYMBOL.match(symbol[1]):
            named = _LIBRARY.search(str(cause))
            library = (named[1] or named[2]).strip() if named else getattr(cause, "path", None) or "an extension"
            return LoadFailure(library, symbol[1], str(torch.__version__), raised_at(cause))
    return None
