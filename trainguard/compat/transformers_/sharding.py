"""Has Transformers and accelerate validate DeepSpeed and FSDP settings, with neither a GPU nor DeepSpeed installed.

Needed while they validate only on the way to starting them (transformers 4.57 to 5.27, accelerate 1.10 to 1.16).
"""

import copy
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig


@dataclass(frozen=True)
class Mismatch:
    """A DeepSpeed value that is neither "auto" nor Trainer's own."""

    name: str
    wanted: Any
    source: str
    """Transformers' description of the arguments that give the wanted value."""


class DeepSpeedComparison(HfTrainerDeepSpeedConfig, HfDeepSpeedConfig):
    """Trainer's comparison of a DeepSpeed config with its arguments, which returns the mismatches as data.

    Transformers' class derives from accelerate's only where DeepSpeed is installed.
    """

    def __init__(self, config: Mapping[str, Any], arguments: Mapping[str, Any], processes: int) -> None:
        # The parent's constructor needs DeepSpeed, and would switch ZeRO on for every model in this process.
        HfDeepSpeedConfig.__init__(self, dict(config))
        self.mismatches: list[str] = []
        self._found: list[Mismatch] = []
        self._arguments = SimpleNamespace(**arguments, world_size=processes)
        self._arguments.get_warmup_steps = partial(TrainingArguments.get_warmup_steps, self._arguments)

    def fill_match(self, ds_key_long: str, hf_val: Any, hf_key: str = "", must_match: bool = True) -> None:
        super().fill_match(ds_key_long, hf_val, hf_key, must_match)
        if self.mismatches:
            self.mismatches.clear()
            self._found.append(Mismatch(ds_key_long, hf_val, hf_key))

    def before_the_model(self) -> list[Mismatch]:
        self._found = []
        self.trainer_config_process(self._arguments, self._arguments.auto_find_batch_size)
        return self._found

    def with_the_model(self, model: Any, steps: int) -> list[Mismatch]:
        self._found = []
        self.trainer_config_finalize(self._arguments, model, steps)
        return self._found

    def zero_stage(self) -> int:
        """Raises what accelerate raises for this config."""
        return DeepSpeedPlugin(hf_ds_config=self).zero_stage


@dataclass(frozen=True)
class FsdpSettings:
    checkpoints_activations: bool = False
    state_dict_type: str | None = None
    """None where the recipe leaves it to the launch."""
    wrapped_classes: str = ""
    """Separated by commas."""


def fsdp_settings(fsdp: Any, fsdp_config: Any) -> FsdpSettings:
    """How Trainer interprets these two arguments. Raises what it or accelerate would raise on any machine."""
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory(prefix="trainguard-") as scratch:
        options = {"fsdp": copy.deepcopy(fsdp), "fsdp_config": copy.deepcopy(fsdp_config)}
        args = TrainingArguments(scratch, use_cpu=True, report_to="none", **options)
        if args.fsdp_config.get("xla"):
            return FsdpSettings()
        # 4.57 hands its settings to accelerate through the environment.
        plugin = getattr(args, "fsdp_plugin_args", None) or {}
        with suppress(RuntimeError, ImportError, AssertionError):  # These are about this machine's devices and torch.
            FullyShardedDataParallelPlugin(**plugin)
        return FsdpSettings(
            bool(plugin.get("activation_checkpointing", args.fsdp_config.get("activation_checkpointing"))),
            plugin.get("state_dict_type"),
            plugin.get("transformer_cls_names_to_wrap") or os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", ""),
        )
