"""A script's own Accelerator, made to need no hardware, reach no tracker, and neither save nor resume."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock
from weakref import WeakSet

from accelerate import Accelerator, PartialState

from trainguard.compat.patcher import Patcher

Method = Callable[..., Any]

_NEEDS_MACHINE = (
    *("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin"),
    *("parallelism_config", "dynamo_backend", "dynamo_plugin", "kwargs_handlers"),
)
_SWITCHES = [f"ACCELERATE_USE_{name}" for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")]


class IdleAccelerators:
    """A Trainer's is left alone. `on_prepared` gets an accelerator and the parts that it has prepared."""

    def __init__(self, patcher: Patcher, switched_off: list[str], on_prepared: Method) -> None:
        self._switched_off, self._on_prepared = switched_off, on_prepared
        self._own: WeakSet[Any] = WeakSet()
        self.resumes = False
        patcher.wrap(PartialState, "__init__", lambda original, state, /, *args, **kwargs: original(state, cpu=True))
        patcher.wrap(Accelerator, "__init__", self._construct)
        patcher.wrap(Accelerator, "prepare", self._prepare)
        idle: dict[str, Method] = dict.fromkeys(("save", "save_model", "save_state"), lambda *args, **kwargs: None)
        for name, instead in (idle | {"prepare_model": _keep, "load_state": self._resume}).items():
            patcher.wrap(Accelerator, name, partial(self._if_own, instead))

    def _construct(self, original: Method, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        if str(sys._getframe(2).f_globals.get("__name__")).startswith("transformers."):
            original(accelerator, *args, **kwargs)
            return
        given = dict(zip(list(inspect.signature(original).parameters)[1:], args, strict=False)) | kwargs
        self._switched_off.extend(name for name in _NEEDS_MACHINE if given.pop(name, None))
        given.pop("log_with", None)
        if given.get("mixed_precision") not in (None, "no"):
            self._switched_off.append("mixed_precision")
        if given.get("mixed_precision") == "fp8":  # The others stay, as scripts choose the model's dtype by them.
            given["mixed_precision"] = "bf16"
        with mock.patch.dict(os.environ, dict.fromkeys(_SWITCHES, "false")):
            original(accelerator, **given)
        self._own.add(accelerator)

    def _prepare(self, original: Method, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(accelerator, *args, **kwargs)
        if accelerator in self._own:
            self._on_prepared(accelerator, [result] if len(args) == 1 else list(result))
        return result

    def _if_own(self, instead: Method, original: Method, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (instead if accelerator in self._own else original)(accelerator, *args, **kwargs)

    def _resume(self, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        self.resumes = True


def _keep(accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It is neither moved, cast nor compiled."""
    accelerator._models.append(model)
    return model
