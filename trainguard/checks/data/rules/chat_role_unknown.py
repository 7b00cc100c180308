"""The chat template drops or rejects a role or a message key of the dataset.

Why: many templates leave out a message whose role they do not know, so the run trains on empty conversations. Others
print the role as it is, and the model learns to answer as `gpt` although inference always prompts it as `assistant`.

The rule renders one conversation of each shape, about 200 at most, and changes one message at a time to see whether the
output changes. It reads the first 1,000 rows of a streaming dataset. During training, it reads the first 256 rows and
only warns. An unknown role that is printed as it is draws an error only if it replaces `assistant` everywhere.

Example:
    {"messages": [{"role": "human", "content": "Hello"}, {"role": "gpt", "content": "Hello to you"}]}

Fix:
    {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello to you"}]}

Quiet for: formats that TRL converts (a `conversations` column with `from` and `value`), templates that translate the
role themselves, custom roles that the template prints, and extra keys beside `content`.

Reports: https://github.com/sgl-project/sglang/issues/40082
"""

from trainguard.checks.data.facts import ChatMismatch
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__, __doc__, "error", "warning", otherwise="the trainer applies no chat template", commands=("check",)
)

MAX_NAMES = 6


def judge(mismatch: ChatMismatch, setup: Setup) -> Findings:
    given = [repr(name[:40]) for name in mismatch.names[:MAX_NAMES]]
    names = " and ".join(given)
    fix = (
        "Rename or merge messages so that 'user' and 'assistant' alternate, with any system prompt in the first user "
        "message; or choose another template with chat_template_path"
    )
    if mismatch.meant:
        renames = (f"{old} to {new!r}" for old, new in zip(given, mismatch.meant, strict=False))
        fix = f"Rename the role {' and '.join(renames)} in the dataset"
    certain = True
    if mismatch.effect == "rejected":
        message = f"The chat template rejects a conversation with {names} messages"
    elif mismatch.effect == "unread":
        message = f"The chat template ignores the message keys {names}, so their text is not trained on"
        fix = "Give every message the keys 'role' and 'content'"
    elif mismatch.effect == "dropped":
        message = f"The chat template leaves out the text of {names} messages"
    else:
        known = " and ".join(map(repr, dict.fromkeys(mismatch.meant)))
        message = (
            f"Wrong role names: the dataset has {names} where the chat template expects {known}, so the model is "
            "trained on roles that inference does not use"
        )
        certain = "assistant" in mismatch.meant and not mismatch.has_assistant
    yield RULE.finding(
        "error" if certain and mismatch.stops else "warning",
        f"{message} (first in row {mismatch.row})" + (f". It raises {mismatch.cause!r}" if mismatch.cause else ""),
        fix=fix,
        location=mismatch.location,
        evidence={"effect": mismatch.effect, "names": list(mismatch.names[:MAX_NAMES]), "source_row": mismatch.row},
    )
