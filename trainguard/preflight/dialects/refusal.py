"""A job that cannot be built because the real program would stop at the same point.

If the check has switched off more than precision or compilation, that may be the cause, so the verdict is incomplete.
That does not hold for an exception whose cause is known.
"""

import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from trainguard.checks.config.facts import Conflict, WrongValue
from trainguard.checks.config.readers.read import Config
from trainguard.engine.bad_input import BadInput, as_bad_input, cause

_VALIDATORS = ("trl.", "peft.", "transformers.trainer", "transformers.training_args")
# Turning these keys off never causes a validation error in those modules.
_NEVER_THE_CAUSE = frozenset({"bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "tf32", "torch_compile", "use_vllm"})
# Without one of these, the check would go on with another model or other rows than the user's.
_CHOOSES_THE_JOB = re.compile(r"model_|dataset|.*_(name|file|split)$")
LORA_TARGETS = "lora_target_modules"


class _Known(NamedTuple):
    """An exception that one setting causes, on any machine and whatever the other settings are."""

    pattern: str
    key: str
    fix: str
    problem: str = ""
    """It replaces the library's words."""


_KNOWN = (
    _Known(
        r"chat_template is not set|does not have a chat template",
        "chat_template_path",
        "Set chat_template_path to a Jinja file or to a model that has a template, or train the instruct model",
        "The tokenizer has no chat template, but the rows are conversations",
    ),
    _Known(
        r"\{% generation %\}",
        "assistant_only_loss",
        "Set chat_template_path to a template with {% generation %} markers, or use prompt and completion columns "
        "in place of assistant_only_loss",
    ),
    _Known(r"`eos_token` .* not found in the vocab", "eos_token", "Set eos_token to the token that ends an answer"),
    _Known(r"`pad_token` .* not found in the vocab", "pad_token", "Set pad_token to one of the tokenizer's tokens"),
    _Known(
        r"Target modules? .* (not found in the base model|is not supported)|Please specify `target_modules`",
        LORA_TARGETS,
        "Set lora_target_modules to names of this model's linear layers, or to all-linear",
    ),
    _Known(r"Invalid task type", "lora_task_type", "Set lora_task_type to one of these, or remove it"),
    _Known(
        r"Specified `attn_implementation=.*` is not supported",
        "attn_implementation",
        "Set attn_implementation to one of these, or remove it",
    ),
)


class Refused(BadInput):
    """`fact` gives the reason to the rules, so that the verdict is `fail` and not `incomplete`."""

    def __init__(self, fact: Any, message: str, where: str | None, without: Collection[str] = ()) -> None:
        super().__init__("config", message, where)
        self.fact = fact
        self.without = without
        """The keys without which the rest of the job may be built."""
        self.stands_alone = True
        """False if it may be caused by a key that it does not name."""


def conflict(key: str, where: str, problem: str, fix: str, without: Collection[str] = ()) -> Refused:
    message = ". ".join(filter(None, [problem.removesuffix("."), fix]))
    return Refused(Conflict(key, where, problem, fix), message, where, without)


def wrong_value(key: str, where: str, problem: str, fix: str = "", without: Collection[str] = ()) -> Refused:
    return Refused(WrongValue(key, where, problem, fix or f"Correct the value of {key}"), problem, where, without)


@contextmanager
def as_known_refusal(message: str, config: Config) -> Iterator[None]:
    """Lets every exception through but those whose cause is known."""
    try:
        yield
    except ValueError as error:
        text = " ".join(str(error).split())
        if (known := next((each for each in _KNOWN if re.search(each.pattern, text)), None)) is None:
            raise
        problem, where = known.problem or f"{message}: {cause(error)}", config.where(known.key, "model_name_or_path")
        raise conflict(known.key, where, problem, known.fix, [known.key]) from error


@contextmanager
def as_refusal(message: str, config: Config, switched_off: Collection[str]) -> Iterator[None]:
    """A `ValueError` from a trainer's validation becomes `Refused`. Anything else may be caused by the check."""
    with as_bad_input("config", message, str(config.path)):
        try:
            with as_known_refusal(message, config):
                yield
        except ValueError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            is_validation = frame.f_globals.get("__name__", "").startswith(_VALIDATORS)
            if not is_validation or not _NEVER_THE_CAUSE.issuperset(switched_off) or " meta" in str(error).lower():
                raise
            named = sorted((key for key in config.entries if "_" in key and key in str(error)), key=str(error).index)
            key = next(iter(named), "")
            fix = f"Change {' or '.join(named)} as this error says" if named else ""
            without = [] if _CHOOSES_THE_JOB.match(key) else [key]
            refusal = conflict(key, config.where(key), f"{message}: {cause(error)}", fix, without)
            refusal.stands_alone = False
            raise refusal from error
