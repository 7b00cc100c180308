"""A job that cannot be built because the real program would stop at the same point.

If the check has switched off more than precision or compilation, that may be the cause, so the verdict is incomplete.
"""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from trainguard.checks.config.facts import Conflict, WrongValue
from trainguard.checks.config.readers.read import Config
from trainguard.engine.bad_input import BadInput, as_bad_input, cause

_VALIDATORS = ("trl.", "peft.", "transformers.trainer", "transformers.training_args")
# Turning these keys off never causes a validation error in those modules.
_NEVER_THE_CAUSE = frozenset({"bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "tf32", "torch_compile", "use_vllm"})


class Refused(BadInput):
    """`fact` gives the reason to the rules, so that the verdict is `fail` and not `incomplete`."""

    def __init__(self, fact: Any, message: str, where: str | None) -> None:
        super().__init__("config", message, where)
        self.fact = fact


def conflict(key: str, where: str, problem: str, fix: str) -> Refused:
    return Refused(Conflict(key, where, problem, fix), f"{problem}. {fix}", where)


def wrong_value(key: str, where: str, problem: str, fix: str = "") -> Refused:
    return Refused(WrongValue(key, where, problem, fix or f"Correct the value of {key}"), problem, where)


@contextmanager
def as_refusal(message: str, config: Config, switched_off: Collection[str]) -> Iterator[None]:
    """A `ValueError` from a trainer's validation becomes `Refused`. Anything else may be caused by the check."""
    with as_bad_input("config", message, str(config.path)):
        try:
            yield
        except ValueError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            is_validation = frame.f_globals.get("__name__", "").startswith(_VALIDATORS)
            if not is_validation or not _NEVER_THE_CAUSE.issuperset(switched_off) or " meta" in str(error).lower():
                raise
            named = (key for key in config.entries if "_" in key and key in str(error))
            key = min(named, key=str(error).index, default="")
            fix = "Change the settings that this error names"
            raise conflict(key, config.where(key), f"{message}: {cause(error)}", fix) from error
