"""Has the trainer call one reward function in a dry run, on test completions with the columns of real rows."""

import re
from dataclasses import replace
from itertools import islice
from traceback import walk_tb
from typing import Any

from torch import nn

from trainguard.checks.rewards.facts import RewardFailure, as_text
from trainguard.checks.rewards.readers.reward_functions import read_failure
from trainguard.compat import trl_rollouts
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_ import first_step
from trainguard.compat.transformers_.trainer import prepare_for_dry_run
from trainguard.core.facts.setup import Setup
from trainguard.inspection.source import causes
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code
from trainguard.probes.fake_weights import needs_values

COMPLETIONS = (
    "<think>\nTwo and two make four.\n</think>\n<answer>4</answer> The answer is \\boxed{4}.\n#### 4",
    "I am not sure.",
    "4",
)
"""The end of a real prompt is tried too, because the tokenizer may know none of these words."""
_TESTED_PROMPTS, _ECHOED_CHARS = 2, 80
_NEEDS_TRAINING_MACHINE = re.compile(
    r"cuda|\bgpus?\b|\bmeta\b|process group|ImportError|ModuleNotFound|api.?key|credential|FileNotFound", re.IGNORECASE
)
_PARSING_ERROR = re.compile(
    r"IndexError|JSONDecodeError|SyntaxError|'NoneType' object|not enough values|could not convert"
)


def try_reward(trainer: Any, index: int, setup: Setup) -> RewardFailure | None:
    """Raises `Unavailable` if the function needs something that a dry run does not have."""
    if isinstance(trainer.reward_funcs[index], nn.Module):
        raise Unavailable("a reward model is run only during training")
    return DryRun().run(lambda: _trial(trainer, index, setup))


def _trial(trainer: Any, index: int, setup: Setup) -> RewardFailure | None:
    prepare_for_dry_run(trainer, Patcher())
    trainer.model.train()
    try:
        with user_code():
            first_step.begin(trainer, needs_values)
            first_rows = islice(trainer.train_dataset, _TESTED_PROMPTS)
            rows = [row for row in first_rows for _ in range(trainer.num_generations)]
            texts = [*COMPLETIONS, as_text(rows[0].get("prompt"))[-_ECHOED_CHARS:]]
        completions = [_ids_of(text, setup) for text in texts]
        with user_code():
            rounds = [trl_rollouts.made_up_round(trainer, rows, ids) for ids in completions]
    except UserCodeError as error:
        raise Unavailable(f"no test batch could be built ({error})") from None
    trl_rollouts.keep_one_reward(trainer, index)
    failures = []
    for text, arguments in zip(texts, rounds, strict=True):
        try:
            with user_code():
                getattr(trainer, trl_rollouts.REWARDS)(*arguments)
        except UserCodeError as error:
            failures.append((text, _diagnose(trainer, error)))
    if not failures:
        return None
    text, failure = max(failures, key=lambda each: each[1].wrong_form)
    always_fails_alike = len(failures) == len(texts) and len({each.error for _, each in failures}) == 1
    may_depend_on_text = failure.source != "result" and _PARSING_ERROR.search(failure.error)
    if failure.missing or failure.wrong_form or (always_fails_alike and not may_depend_on_text):
        return failure
    return replace(failure, completion=text)


def _ids_of(text: str, setup: Setup) -> list[int]:
    assert setup.tokenizer is not None
    tokenizer = setup.tokenizer.source
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with user_code():
        return [*tokenizer(text, add_special_tokens=False)["input_ids"], *ending]


def _diagnose(trainer: Any, error: UserCodeError) -> RewardFailure:
    raised = error.__cause__ or error
    texts = (f"{type(cause).__name__} {cause}" for cause in causes(raised))
    if any(map(_NEEDS_TRAINING_MACHINE.search, texts)) or _lacks_environment_variable(raised):
        raise Unavailable(f"it needs the training machine ({error})")
    if (failure := read_failure(trainer, raised)) is None:
        raise Unavailable(f"the trainer's code for rewards raises {error}")
    return failure


def _lacks_environment_variable(error: BaseException) -> bool:
    """Whether an environment variable is missing."""
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    return isinstance(error, KeyError) and modules[-1:] == ["os"]
