"""Patches a script's Trainer so that it needs no hardware, contacts no tracker, and stops at `train`."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants

from trainguard.compat.models import has_weights
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_ import weightless
from trainguard.compat.transformers_.real_run import RealRun, real_run, set_real_run

Method = Callable[..., Any]

_WRITERS = ("save_model", "push_to_hub", "create_model_card", "init_hf_repo")
_TRL_DEFAULTS = {
    "precompute_ref_log_probs": False,
    "activation_offloading": False,
    "use_vllm": False,
    "log_completions_hub_repo": None,
}


class IdleTrainers:
    def __init__(self, patcher: Patcher, scratch: Path, switched_off: list[str], on_train: Method) -> None:
        self._patcher, self._scratch = patcher, scratch
        self._switched_off, self._on_train = switched_off, on_train
        self.built = 0
        self.given: dict[str, Any] = {}
        """The script's original values of the arguments that a check changes."""
        patcher.set(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patcher.wrap(transformers.TrainingArguments, "__post_init__", self._arguments)
        patcher.wrap(transformers.Trainer, "__init__", self._construct)
        self._stop(transformers.Trainer)

    def _stop(self, cls: type) -> None:
        self._patcher.wrap(cls, "train", self._train)
        self._patcher.wrap(cls, "evaluate", _evaluate)
        for name in _WRITERS:
            self._patcher.wrap(cls, name, lambda *args, **kwargs: None)

    def _train(self, original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        resume = kwargs.get("resume_from_checkpoint", args[0] if args else None)
        resume = os.fspath(resume) if isinstance(resume, os.PathLike) else resume
        known = real_run(trainer)
        folder = known.output_dir if trainer.args.output_dir == str(self._scratch) else trainer.args.output_dir
        set_real_run(
            trainer, RealRun(folder, given=self.given, resume=resume if isinstance(resume, str | bool) else None)
        )
        self._on_train(trainer)

    def _arguments(self, original: Method, args: Any) -> None:
        precision = {"bf16": args.bf16, "fp16": args.fp16}
        self.given |= {"use_cpu": args.use_cpu}
        if args.bf16 is None and not args.fp16:  # TRL turns it on.
            self.given["bf16"] = True
        self._switch_off_hardware(args)
        original(args)
        vars(args).update(precision)  # Scripts choose the model's dtype by these.

    def _construct(self, original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        self._stop(type(trainer))  # A subclass's `train` need not call Trainer's.
        folder = None
        for value in (*args, *kwargs.values()):
            if isinstance(value, transformers.TrainingArguments):
                self._switch_off_hardware(value)  # The script may have changed them since.
                value.report_to, folder = [], value.output_dir
                try:
                    Path(folder).mkdir(parents=True, exist_ok=True)
                except OSError:  # Trainer would raise. The check goes on, and `save-would-fail` reports it.
                    value.output_dir = str(self._scratch)
        original(trainer, *args, **kwargs)
        self.built += 1
        set_real_run(trainer, RealRun(folder or trainer.args.output_dir, given=self.given))

    def _switch_off_hardware(self, args: Any) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
        defaults |= _TRL_DEFAULTS
        given = {name: getattr(args, name) for name in defaults if hasattr(args, name)}
        kept, switched_off = weightless.arguments(given, self._scratch)
        kept["output_dir"] = args.output_dir
        dropped = {name: defaults[name] for name in given.keys() - kept.keys()}
        if hasattr(args, "distributed_state"):  # `__post_init__` has filled these in, and Trainer relies on that.
            dropped = {name: value for name, value in dropped.items() if isinstance(value, bool)}
            switched_off = [name for name in switched_off if name in dropped]
        self.given |= {name: given[name] for name in switched_off}
        vars(args).update(dropped | kept)
        self._switched_off += switched_off


def _evaluate(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if has_weights(trainer.model):
        return original(trainer, *args, **kwargs)
    # The evaluation is not run, so whichever metric the script asks for is NaN. A script may pickle the result.
    return defaultdict(partial(float, "nan"), {f"{kwargs.get('metric_key_prefix', 'eval')}_loss": math.nan})
