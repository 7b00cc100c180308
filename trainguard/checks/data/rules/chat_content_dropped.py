"""The chat template leaves out text that the data means to teach: tool calls, tools, reasoning or a system turn.

Why: a template prints only what it knows. One without tools turns each call into an empty answer, and one that is made
for inference strips all reasoning. The loss falls as usual, and the model learns to skip what the data was made for.

Example:
    {"role": "assistant", "content": "", "tool_calls": [...]}   # under a template that prints only `content`

Fix: train with a template that prints these parts (`chat_template_path`), or write them into `content`.

Quiet for: reasoning that is dropped from earlier turns only; ids and other metadata; and parts that the messages also
spell out. Live, the first 256 rows are read, unless they are packed.
"""

from trainguard.checks.data.facts import DroppedContent
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", commands=("check",))

_PARTS = {
    "tool calls": "the assistant's tool calls",
    "tools": "the definitions of the tools",
    "reasoning": "the reasoning of the last answer",
    "system": "the system turn",
}


def judge(content: DroppedContent, setup: Setup) -> Findings:
    fix = "set chat_template_path, or the tokenizer's chat_template, to a template that prints them"
    if content.read_key:
        fix = f"move the reasoning from {content.key!r} to {content.read_key!r}, which the template reads"
    elif content.key != "content":
        fix += f"; or write them into the {'first user message' if content.parts == ('system',) else 'content'}"
    yield RULE.warning(
        f"the chat template leaves out {' and '.join(_PARTS[part] for part in content.parts)}, so the model never "
        f"sees them (first in row {content.row}: {content.example[:60]!r})",
        fix=fix,
        location=content.location,
        evidence={"parts": list(content.parts), "source_row": content.row},
    )
