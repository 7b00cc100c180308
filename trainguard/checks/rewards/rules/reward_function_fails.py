"""A reward function needs a column that the dataset lacks, raises an exception, or returns the wrong number of rewards.

Why: it is first called after the models are loaded and the first completions are generated. `check` has the trainer
call each function in a forked process, with the columns of the first 2 rows and 4 test completions: one with reasoning
tags and a boxed answer, a plain sentence, a number, and the end of the prompt.

A missing column, the wrong completion format, or the same exception for all 4 is an error. An exception for only some
of them, or one that a parser raises when it finds nothing, is a warning. During training, the rule explains the
exception that ends the run.

Example:
    def correct(completions, answer, **kwargs):
        return [float(c.strip() == a) for c, a in zip(completions, answer)]   # the prompts are conversations

Fix:
    return [float(c[-1]["content"].strip() == a) for c, a in zip(completions, answer)]

Quiet for: reward models, and functions that need a service, another process, a GPU, or a package, file or environment
variable that this machine lacks. `check` lists those as skipped.
"""

from difflib import get_close_matches

from trainguard.checks.rewards.facts import RewardFailure
from trainguard.checks.rewards.rules._rollouts import REWARD_FUNCTIONS, quoted
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", needs=(REWARD_FUNCTIONS,), explains_exception=True)

_MAX_SHOWN_COLUMNS = 12


def judge(failure: RewardFailure, setup: Setup) -> Findings:
    problem, fix = _missing_column(failure) if failure.missing and failure.source != "model" else _diagnosis(failure)
    yield RULE.finding(
        "error" if failure.completion is None else "warning",
        f"The reward {'model' if failure.source == 'model' else 'function'} {failure.name} {problem}",
        fix=fix,
        location=failure.location,
        rows=failure.rows,
        evidence={"function": failure.name, "error": failure.error, "missing": list(failure.missing)},
    )


def _missing_column(failure: RewardFailure) -> tuple[str, str]:
    needed, others = failure.missing[0], [column for column in failure.columns if column != "prompt"]
    if needed in ("prompt", "completion"):
        problem = f"has an argument {needed!r}, but the trainer passes '{needed}s'"
        return problem, f"Rename the argument to {needed}s, which is a list"
    fix = f"Add the column {needed!r} to the dataset, and keep remove_unused_columns false"
    if nearest := get_close_matches(needed, others, 1) or (others if len(others) == 1 else []):
        fix = f"Rename the column {nearest[0]!r} to {needed!r}, or make the function read {nearest[0]!r}"
    missing = some(list(map(repr, failure.missing)))
    present = some(list(map(repr, failure.columns)), _MAX_SHOWN_COLUMNS)
    return f"needs a column that the dataset lacks: {missing}. The dataset has {present}", fix


def _diagnosis(failure: RewardFailure) -> tuple[str, str]:
    error = failure.error
    if failure.source == "model":
        fix = "Pass the reward model's tokenizer in reward_processing_classes, and keep texts within its maximum length"
        return f"fails on a prompt and completion: {error}", fix
    if failure.wrong_form and failure.gets_messages:
        problem = "expects each completion to be a string, but with conversational prompts it is a list of messages"
        return f"{problem}: {error}", 'Read the text as completion[-1]["content"]'
    if failure.wrong_form:
        problem = "expects each completion to be a list of messages, but with plain prompts it is a string"
        fix = "Convert the prompts to lists of messages"
        fix += "" if failure.source == "library" else ", or use the completion as a string"
        return f"{problem}: {error}", fix
    if "unexpected keyword argument" in error:
        return f"does not accept all the arguments that the trainer passes: {error}", "Add **kwargs to its signature"
    if failure.completion is not None:
        fix = "Return a low reward for a completion that cannot be parsed, because the policy may generate anything"
        return f"fails on the test completion {quoted(failure.completion)}: {error}", fix
    if failure.source == "result":
        return f"does not return a valid list of rewards: {error}", "Return one number, or None, for each completion"
    return f"fails: {error}", "Correct the function, or catch the exception in it and return None for that completion"
