"""Preflight of a framework's config: the framework itself loads a copy of it, up to its trainer's `train`."""

import os
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from trainguard.checks.config.facts import Conflict, KeyProblem, WrongValue
from trainguard.checks.config.readers.keys import capped, emit_repeats, unread_key
from trainguard.checks.config.readers.read import Config
from trainguard.checks.run.facts.memory import Deployment
from trainguard.compat.patcher import Patcher
from trainguard.core.facts.setup import Framework as FrameworkFacts
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import summarise
from trainguard.engine.bad_input import BadInput, Reported, as_bad_input, cause
from trainguard.engine.reporter import Reporter
from trainguard.preflight.frameworks.base import Framework, Values
from trainguard.render.text import counted


def check_framework(
    framework: Framework, config: Config, reporter: Reporter, max_rows: int | None, load_weights: bool
) -> None:
    """Fills `reporter.report`. Raises `BadInput` if the framework does not reach training."""
    framework.require_installed(config)
    reporter.setup = Setup(framework=FrameworkFacts(framework.name))
    reporter.set_options(key_places={key: entry.where for key, entry in config.entries.items()})
    values = {key: entry.value for key, entry in config.entries.items() if not entry.is_reset}
    with tempfile.TemporaryDirectory(prefix="trainguard-", ignore_cleanup_errors=True) as scratch, Patcher() as patcher:
        with as_bad_input("config", f"cannot load {framework.title}", str(config.path)):
            os.environ.update(framework.environment(values) | os.environ)
            known = _with_known_keys(framework, config, values, reporter)
            if not load_weights:
                framework.skip_weight_downloads(patcher)
        checked, switched_off = _for_checking(framework, known, Path(scratch))
        (copy := Path(scratch, "config.yaml")).write_text(yaml.safe_dump(checked, sort_keys=False), encoding="utf-8")
        from trainguard.preflight.script import check_script  # It imports torch, so bad input is rejected first.

        from_config = list(switched_off)

        def on_trainer(trainer: Any) -> None:
            _describe_run(framework, trainer, reporter, is_on_cpu=bool(known.get("use_cpu")) and not from_config)
            switched_off[:] = from_config  # The others are the framework's defaults, not settings of this job.

        module, *arguments = framework.one_process(str(copy), checked)
        options: dict[str, Any] = {"switched_off": switched_off, "on_trainer": on_trainer}
        try:
            check_script(module, arguments, True, reporter, max_rows, load_weights, **options)
        except BadInput as problem:
            raise _explained(problem, framework, config, reporter, from_config) from problem.__cause__


def for_its_command(framework: Framework, reporter: Reporter) -> Callable[[Any], None]:
    """The `on_trainer` of `check_script`, for a framework that is checked as a module."""

    def on_trainer(trainer: Any) -> None:
        from trainguard.compat.transformers_.real_run import real_run

        given = real_run(trainer).given
        is_on_cpu = bool(given.get("use_cpu")) and not any(given.get(key) for key in ("bf16", "fp16", "deepspeed"))
        _describe_run(framework, trainer, reporter, is_on_cpu=is_on_cpu)

    return on_trainer


def _describe_run(framework: Framework, trainer: Any, reporter: Reporter, *, is_on_cpu: bool) -> None:
    from trainguard.compat.transformers_.real_run import real_run, set_real_run

    unknown = (
        f"{framework.title} chooses its dtypes and kernels from the training hardware, which a check does not have"
    )
    deployment = Deployment(on_gpu=False) if is_on_cpu else Deployment(unknown=unknown)
    set_real_run(trainer, replace(real_run(trainer), saves_at_end=True, deployment=deployment, given={}))
    size, steps = trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps
    summarise(
        reporter.report,
        "steps",
        f"batch size {size} per device x {counted(steps, 'accumulation step')}, in each process",
    )


def _with_known_keys(framework: Framework, config: Config, values: Values, reporter: Reporter) -> Values:
    """Reports the unknown keys and drops those that it would reject, so the model and the data are still checked."""
    known, refused = framework.known_keys(values), []
    emit_repeats(config, reporter)
    for key in capped([key for key in values if key not in known], config, reporter):
        problem = unread_key(key, config.where(key), known, framework.title)
        if framework.refuses_unknown_keys and problem.kind in ("unknown", "removed"):
            problem = KeyProblem(key, problem.where, "refused", framework.title)
        reporter.emit(problem)
        refused += [key] if framework.refuses_unknown_keys else []
    reporter.checked(KeyProblem, WrongValue, Conflict)
    return {key: value for key, value in values.items() if key not in refused}


def _for_checking(framework: Framework, values: Values, scratch: Path) -> tuple[Values, list[str]]:
    """The config to check, and the hardware keys that were switched off in it."""

    def among(patterns: tuple[str, ...]) -> list[str]:
        return [key for key in values if any(fnmatchcase(key, pattern) for pattern in patterns)]

    hardware, services = among(framework.needs_machine), among(framework.needs_service)
    kept = {key: value for key, value in values.items() if key not in (*hardware, *services)}
    kept |= framework.for_checking(kept, scratch)
    attention = ["attn_implementation"] if framework.asks_for_attention_kernel(values) else []
    return kept, [*(key for key in hardware if values[key]), *attention]


def _explained(
    problem: BadInput, framework: Framework, config: Config, reporter: Reporter, switched_off: list[str]
) -> BadInput:
    """A validation error of the framework fails the check, unless the check's changes may have caused it."""
    if isinstance(problem, Reported) or (error := problem.__cause__) is None:
        return problem
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    text = cause(error)
    is_validation = isinstance(error, ValueError) and frame.f_globals.get("__name__", "").startswith(
        framework.validators
    )
    has_changes = bool(switched_off) and any(word in text.lower() for word in _stems(switched_off))
    if not is_validation or has_changes or reporter.has_error("unknown-config-key"):
        message = problem.message.replace("the script", framework.title, 1)
        return BadInput("config", message, str(config.path))
    key = min((key for key in config.entries if key.lower() in text.lower()), key=lambda key: -len(key), default="")
    reporter.emit(Conflict(key, config.where(key), f"{framework.title} rejects this config: {text}", _FIX))
    return Reported("config", text, config.where(key))


_FIX = "Change the settings that this error names"
_OTHER_NAMES = {"attn_implementation": ("attention", "attn"), "load_in_4bit": ("4bit", "4-bit", "qlora")}


def _stems(keys: list[str]) -> set[str]:
    """The words that an error message may use for these keys."""
    return {word for key in keys for word in (key, key.split("_")[0][:5], *_OTHER_NAMES.get(key, ()))}
