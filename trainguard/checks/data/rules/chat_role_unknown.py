"""The chat template drops or rejects a role or a message key of the data.

Why: many templates leave out a message whose role they do not know, so the run trains on empty conversations. Others
print the role as it is, and the model learns to answer as `gpt` although it is always asked as `assistant`.

Example:
    {"messages": [{"role": "human", "content": "Hello"}, {"role": "gpt", "content": "Hello to you"}]}

Fix:
    {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello to you"}]}

Quiet for: formats that TRL converts (a `conversations` column with `from` and `value`), templates that translate the
role themselves, roles of your own that the template prints, and extra keys beside `content`. Live it is a warning.

Reports: https://github.com/sgl-project/sglang/issues/40082
"""

from trainguard.checks.data.facts import ChatMismatch
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", commands=("check",))

MAX_NAMES = 6


def judge(mismatch: ChatMismatch, setup: Setup) -> Findings:
    given = [repr(name[:40]) for name in mismatch.names[:MAX_NAMES]]
    names = " and ".join(given)
    fix = "use the roles that the template knows, in the order that it expects, or set chat_template_path to another"
    if mismatch.meant:
        fix = "rename " + " and ".join(f"{old} to {new!r}" for old, new in zip(given, mismatch.meant, strict=False))
    certain = True
    if mismatch.effect == "rejected":
        message = f"the chat template rejects a conversation with {names} messages"
    elif mismatch.effect == "unread":
        message = f"messages are written under {names}, which the chat template does not read"
        fix = "give every message the keys 'role' and 'content'"
    elif mismatch.effect == "dropped":
        message = f"the chat template leaves out the text of {names} messages"
    else:
        known = " and ".join(map(repr, dict.fromkeys(mismatch.meant)))
        message = f"the data has {names} messages where the chat template knows {known}, and prints them as they are"
        certain = "assistant" in mismatch.meant and not mismatch.has_assistant
    yield RULE.finding(
        "error" if certain and mismatch.stops else "warning",
        f"{message} (first in row {mismatch.row})" + (f": {mismatch.cause}" if mismatch.cause else ""),
        fix=fix,
        location=mismatch.location,
        evidence={"effect": mismatch.effect, "names": list(mismatch.names[:MAX_NAMES]), "source_row": mismatch.row},
    )
