"""Has the trainer call one reward function in a dry run, on made-up completions with the columns of real rows."""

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
from trainguard.compat.transformers_ import rehearsal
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
"""The end of a real prompt is tried too, as the tokenizer may know none of these words."""
_PROMPTS, _ECHOED = 2, 80
_NEEDS_MACHINE = re.compile(
    r"cuda|\bgpus?\b|\bmeta\b|process group|ImportError|ModuleNotFound|api.?key|credential|FileNotFound", re.IGNORECASE
)
_OF_PARSING = re.compile(
    r"IndexError|JSONDecodeError|SyntaxError|'NoneType' object|not enough values|could not convert"
)


def try_reward(trainer: Any, place: int, setup: Setup) -> RewardFailure | None:
    """Raises `Unavailable` where the function needs what a dry run does not have."""
    if isinstance(trainer.reward_funcs[place], nn.Module):
        raise Unavailable("a reward model is run only in training")
    return DryRun().run(lambda: _trial(trainer, place, setup))


def _trial(trainer: Any, place: int, setup: Setup) -> RewardFailure | None:
    prepare_for_dry_run(trainer, Patcher())
    trainer.model.train()
    try:
        with user_code():
            rehearsal.begin(trainer, needs_values)
            rows = [row for row in islice(trainer.train_dataset, _PROMPTS) for _ in range(trainer.num_generations)]
            texts = [*COMPLETIONS, as_text(rows[0].get("prompt"))[-_ECHOED:]]
        completions = [_ids_of(text, setup) for text in texts]
        with user_code():
            rounds = [trl_rollouts.made_up_round(trainer, rows, ids) for ids in completions]
    except UserCodeError as error:
        raise Unavailable(f"no round could be made up ({error})") from None
    trl_rollouts.keep_one_reward(trainer, place)
    failures = []
    for text, arguments in zip(texts, rounds, strict=True):
        try:
            with user_code():
                getattr(trainer, trl_rollouts.REWARDS)(*arguments)
        except UserCodeError as error:
            failures.append((text, _explained(trainer, error)))
    if not failures:
        return None
    text, failure = max(failures, key=lambda each: each[1].wrong_form)
    is_always = len(failures) == len(texts) and len({each.error for _, each in failures}) == 1
    may_be_of_text = failure.source != "result" and _OF_PARSING.search(failure.error)
    if failure.missing or failure.wrong_form or (is_always and not may_be_of_text):
        return failure
    return replace(failure, completion=text)


def _ids_of(text: str, setup: Setup) -> list[int]:
    assert setup.tokenizer is not None
    tokenizer = setup.tokenizer.source
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with user_code():
        return [*tokenizer(text, add_special_tokens=False)["input_ids"], *ending]


def _explained(trainer: Any, error: UserCodeError) -> RewardFailure:
    raised = error.__cause__ or error
    if any(_NEEDS_MACHINE.search(f"{type(cause).__name__} {cause}") for cause in causes(raised)) or _is_unset(raised):
        raise Unavailable(f"it needs the training machine ({error})")
    if (failure := read_failure(trainer, raised)) is None:
        raise Unavailable(f"the trainer's own code for rewards raises {error}")
    return failure


def _is_unset(error: BaseException) -> bool:
    """Whether it is about a variable of the environment."""
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    return isinstance(error, KeyError) and modules[-1:] == ["os"]
