"""A reward function asks for a column that the data lacks, raises, or returns the wrong number of rewards.

Why: it is first called once the models are loaded and the first completions are generated. `check` has the trainer call
each function in a forked process, on four made-up completions with the columns of the first rows. An exception that
may be due to what a completion says is a warning there. Live, the exception that ends the run gets this diagnosis.

Example:
    def correct(completions, answer, **kwargs):
        return [float(c.strip() == a) for c, a in zip(completions, answer)]   # the prompts are conversations

Fix:
    return [float(c[-1]["content"].strip() == a) for c, a in zip(completions, answer)]

Quiet for: a function that needs a service, another process, a GPU, or a package, file or variable that this machine
lacks; and reward models. `check` lists those as skipped.
"""

from difflib import get_close_matches

from trainguard.checks.rewards.facts import RewardFailure
from trainguard.checks.rewards.rules._rounds import quoted
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", explains_exception=True)


def judge(failure: RewardFailure, setup: Setup) -> Findings:
    message, fix = _diagnosis(failure)
    yield RULE.finding(
        "error" if failure.completion is None else "warning",
        f"the reward function {failure.name} {message}",
        fix=fix,
        location=failure.location,
        rows=failure.rows,
        evidence={"function": failure.name, "error": failure.error, "missing": list(failure.missing)},
    )


def _diagnosis(failure: RewardFailure) -> tuple[str, str]:
    error = failure.error
    if failure.source == "model":
        fix = "pass its own tokenizer in reward_processing_classes, and keep the texts within its positions"
        return f"is a model, whose pass over prompt and completion raises {error}", fix
    if failure.missing:
        wanted, others = failure.missing[0], [column for column in failure.columns if column != "prompt"]
        nearest = get_close_matches(wanted, others, 1) or (others if len(others) == 1 else [])
        fix = f"add {wanted!r} to the data, and leave remove_unused_columns off"
        if wanted in ("prompt", "completion"):
            fix = f"call the argument {wanted}s"
        elif nearest:
            fix = f"rename the column {nearest[0]!r} to {wanted!r}, or have the function read {nearest[0]!r}"
        present = some(list(map(repr, failure.columns)), 12)
        return f"needs the column {some(list(map(repr, failure.missing)))}, and the data has {present}", fix
    if failure.wrong_form and failure.gets_messages:
        cause = "it takes a completion for a text, and as the prompts are conversations, each is a list of messages"
        return f"raises {error}: {cause}", 'read the text as completion[-1]["content"]'
    if failure.wrong_form:
        fix = "make the prompts conversations" + (", or use the completion as it is" * (failure.source != "library"))
        return f"raises {error}: it takes a completion for messages, and each is a text", fix
    if "unexpected keyword argument" in error:
        return f"raises {error}: the trainer passes each column, and arguments of its own", "let it take **kwargs"
    if failure.completion is not None:
        fix = "return a low reward for a completion that cannot be parsed, as the policy may write anything"
        return f"raises {error} for the made-up completion {quoted(failure.completion)}", fix
    if failure.source == "result":
        return f"returns no list of rewards ({error})", "return one number, or None, for each completion"
    return f"raises {error}", "correct it, or catch what may fail in it and return None for that completion"
