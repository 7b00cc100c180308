"""The `TorchFunctionMode` of all traces. It passes each operation to its listeners, and changes no result."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.function_mode import wrap_compiler_switch, wrap_inference_fast_paths
from trainguard.compat.torch_.tensors import leave_mode
from trainguard.core.findings import TrainGuardError
from trainguard.inspection.source import causes, running_modules


@dataclass(slots=True)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


class Listener:
    def before(self, call: Call) -> None:
        """It may replace the call's arguments, or raise `TrainGuardError` to keep it from running."""

    def after(self, call: Call) -> None:
        """The call has its result."""

    def failed(self, call: Call, error: Exception) -> None:
        """The call raised an exception, which propagates to the caller and may be caught there."""


class ModelListener(Listener):
    """Knows the paths of a model's modules, and the fact that explains the last call that failed."""

    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        self.paths = paths
        self._failure: tuple[BaseException | None, Any] = None, None

    def running_path(self) -> str | None:
        return next((self.paths[module] for module in running_modules() if module in self.paths), None)

    def fact_for(self, error: BaseException) -> Any:
        """The fact, if this exception comes from that call. An exception that the model caught is not a fault."""
        raised, fact = self._failure
        return fact if any(cause is raised for cause in causes(error)) else None


class Trace(TorchFunctionMode):
    """It is suspended for code that would run differently under a mode: compiled functions and inference kernels."""

    def __init__(self, *listeners: Listener) -> None:
        super().__init__()
        self._listeners = listeners
        self._patcher = Patcher()
        self._compiled_call: FrameType | None = None
        self.met_compiled_code = False
        self.bug: Exception | None = None
        """An exception from a listener. It turns all listeners off, and the pass continues."""

    def __enter__(self) -> "Trace":
        wrap_compiler_switch(self._patcher, self._switch_compiler)
        wrap_inference_fast_paths(self._patcher, self._forward_untraced)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        leave_mode(self)
        self._patcher.undo()
        self._listeners = ()  # They may refer to the owner of this trace.

    start, stop = __enter__, __exit__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        call = Call(getattr(func, "__name__", ""), func, args, kwargs or {})
        self._notify("before", call)
        try:
            call.result = func(*call.args, **call.kwargs)
        except Exception as error:
            self._notify("failed", call, error)
            raise
        self._notify("after", call)
        return call.result

    def _notify(self, event: str, *details: Any) -> None:
        try:
            for listener in self._listeners:
                getattr(listener, event)(*details)
        except TrainGuardError:
            raise
        except Exception as error:
            self.bug, self._listeners = error, ()

    def _switch_compiler(self, original: Callable[..., Any], callback: Any) -> Any:
        """The compiler would trace the mode into its graph, and compile again once the mode is gone."""
        caller = sys._getframe(1)
        while caller.f_back is not None and caller.f_globals["__name__"].startswith("trainguard."):
            caller = caller.f_back
        if self._compiled_call is caller:
            self._compiled_call = None
            super().__enter__()
        elif callback is not None and self._compiled_call is None and leave_mode(self):
            self._compiled_call, self.met_compiled_code = caller, True
        return original(callback)

    def _forward_untraced(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module.training or torch.compiler.is_compiling() or not leave_mode(self):
            return original(module, *args, **kwargs)
        try:
            return original(module, *args, **kwargs)
        finally:
            super().__enter__()
