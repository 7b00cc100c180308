"""Tells an `UneditedLoop` when the program compiles its model, or enters other compiled code."""

from typing import Any
from weakref import ref

from trainguard.compat.patcher import PatchedMethod, Patcher
from trainguard.compat.torch_ import loop_patches
from trainguard.runtime.guard import Method


def watch_compiler(weak_loop: ref[Any]) -> Patcher:
    """These patches are global, so they must not keep the loop alive."""

    def compile_(original: Method, model: Any = None, **options: Any) -> Any:
        if (loop := weak_loop()) is not None and isinstance(model, PatchedMethod) and model.__self__ is loop.run.model:
            loop.stop_for_compiled_caller()  # `Module.compile` is about to compile the guard's wrapper.
            model = model.__wrapped__
        compiled = original(model, **options)
        if loop is not None and model is loop.run.model and loop.is_on and not loop.has_begun:
            loop.switch_to_compiled(compiled)
        return compiled

    def switch(original: Method, callback: Any) -> Any:
        if callback is not None and (loop := weak_loop()) is not None:
            loop.stop_for_compiled_caller()
        return original(callback)

    patcher = Patcher()
    loop_patches.wrap_compile(patcher, compile_)
    loop_patches.wrap_compiler_switch(patcher, switch)
    return patcher
