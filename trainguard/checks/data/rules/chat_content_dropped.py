"""The chat template leaves out text that the dataset is meant to teach: tool calls, tools, reasoning or a system turn.

Why: a template renders only what it knows. One without tool support turns each tool call into an empty answer, and one
that is made for inference strips all reasoning. The loss falls as usual, and the model never learns those parts.

The rule renders one conversation of each shape, about 200 at most, and changes one part at a time to see whether the
output changes. It also compares the rendered last answer with the dataset's, which finds reasoning that is cut off at
any marker. It reads the first 1,000 rows of a streaming dataset. During training, it reads the first 256 rows, unless
they are packed.

Example:
    {"role": "assistant", "content": "", "tool_calls": [...]}   # under a template that prints only `content`

Fix: train with a template that renders these parts (`chat_template_path`), or write them into `content`.

Quiet for: reasoning that is dropped from earlier turns only; an empty reasoning block; ids and other metadata; and
parts that also appear in the text of the messages.
"""

from trainguard.checks.data.facts import DroppedContent
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="the trainer applies no chat template", commands=("check",))

_PARTS = {
    "tool calls": "the assistant's tool calls",
    "tools": "the tool definitions",
    "reasoning": "the reasoning of the last answer",
    "system": "the system turn",
}


def judge(content: DroppedContent, setup: Setup) -> Findings:
    fix = "Set chat_template_path, or the tokenizer's chat_template, to a template that renders this text"
    if content.read_key:
        fix = f"Move the reasoning from {content.key!r} to {content.read_key!r}, which the template reads"
    elif content.key != "content":
        fix += f"; or write it into the {'first user message' if content.parts == ('system',) else 'content'}"
    yield RULE.warning(
        f"The chat template leaves out {' and '.join(_PARTS[part] for part in content.parts)}, so the model never "
        f"sees this text (first in row {content.row}: {content.example[:60]!r})",
        fix=fix,
        location=content.location,
        evidence={"parts": list(content.parts), "source_row": content.row},
    )
