"""Patches a script's Accelerator so that it needs no hardware, contacts no tracker, and neither saves nor resumes."""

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

_HARDWARE_ARGUMENTS = (
    *("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin"),
    *("parallelism_config", "dynamo_backend", "dynamo_plugin", "kwargs_handlers"),
)
_SWITCHES = [f"ACCELERATE_USE_{name}" for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")]


class IdleAccelerators:
    """A Trainer's accelerator is not changed. `on_prepared` gets an accelerator and the objects that it prepared."""

    def __init__(self, patcher: Patcher, switched_off: list[str], on_prepared: Method) -> None:
        self._switched_off, self._on_prepared = switched_off, on_prepared
        self._of_script: WeakSet[Any] = WeakSet()
        self.resumes = False
        patcher.wrap(PartialState, "__init__", lambda original, state, /, *args, **kwargs: original(state, cpu=True))
        patcher.wrap(Accelerator, "__init__", self._construct)
        patcher.wrap(Accelerator, "prepare", self._prepare)
        idle: dict[str, Method] = dict.fromkeys(("save", "save_model", "save_state"), lambda *args, **kwargs: None)
        for name, instead in (idle | {"prepare_model": _keep, "load_state": self._resume}).items():
            patcher.wrap(Accelerator, name, partial(self._if_of_script, instead))

    def _construct(self, original: Method, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        if str(sys._getframe(2).f_globals.get("__name__")).startswith("transformers."):
            original(accelerator, *args, **kwargs)
            return
        given = dict(zip(list(inspect.signature(original).parameters)[1:], args, strict=False)) | kwargs
        self._switched_off.extend(name for name in _HARDWARE_ARGUMENTS if given.pop(name, None))
        given.pop("log_with", None)
        if given.get("mixed_precision") not in (None, "no"):
            self._switched_off.append("mixed_precision")
        if given.get("mixed_precision") == "fp8":  # The others stay, as scripts choose the model's dtype by them.
            given["mixed_precision"] = "bf16"
        with mock.patch.dict(os.environ, dict.fromkeys(_SWITCHES, "false")):
            original(accelerator, **given)
        self._of_script.add(accelerator)

    def _prepare(self, original: Method, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(accelerator, *args, **kwargs)
        if accelerator in self._of_script:
            self._on_prepared(accelerator, [result] if len(args) == 1 else list(result))
        return result

    def _if_of_script(self, instead: Method, original: Method, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (instead if accelerator in self._of_script else original)(accelerator, *args, **kwargs)

    def _resume(self, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        self.resumes = True


def _keep(accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces `prepare_model`. The model is not moved, cast or compiled."""
    accelerator._models.append(model)
    return model
