"""What chat and preference data means to teach, against what the template and the trainer leave of it."""

import pytest
import transformers

import trainguard
from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import TEMPLATE, dpo, trl, turn, warning
from tests.recipes.parts import trl_trainer

DROPPED = "chat-content-dropped"
TOOL = {"type": "function", "function": {"name": "w20", "description": "w21"}}
CALL = {"id": "call-1", "type": "function", "function": {"name": "w20", "arguments": {"city": "w22"}}}
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}" + TEMPLATE.replace(
    "</s>", "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments.city }} {% endfor %}</s>"
)
NO_THOUGHTS = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
LAST_THOUGHT = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
BY_KEY = NO_THOUGHTS.replace("{{ m.content", "{{ m.reasoning_content or '' }} {{ m.content")
NO_SYSTEM = TEMPLATE.replace("m in messages", "m in messages if m.role != 'system'")


def chats(answer, before=(), **columns):
    return [{"messages": [*before, *turn("user", text), *answer], **columns} for text in kit.texts()]


def sft(folder, data, template=TEMPLATE, **args):
    tokenizer, args = kit.tokenizer(chat_template=template), {"max_steps": 1, "gradient_checkpointing": False} | args
    return trl_trainer(folder, trl.SFTTrainer, trl.SFTConfig, data, runs.policy(), tokenizer, args)


CALLING = chats(turn("assistant", "", tool_calls=[CALL]), tools=[TOOL])
THINKING = turn("assistant", "<think> w30 w31 </think> w32")


@kit.both_ways
@pytest.mark.parametrize(
    ("data", "template", "parts"),
    [
        (CALLING, TEMPLATE, ["tool calls", "tools"]),
        (chats(THINKING), NO_THOUGHTS, ["reasoning"]),
        (chats(turn("assistant", "w32", thinking="w30 w31")), TEMPLATE, ["reasoning"]),
        (chats(THINKING), BY_KEY, ["reasoning"]),
        (chats(turn("assistant", "w32"), turn("system", "w40")), NO_SYSTEM, ["system"]),
        (CALLING, WITH_TOOLS, None),
        (chats(THINKING, turn("user", "w9") + THINKING), LAST_THOUGHT, None),
        (chats(turn("assistant", "w32"), turn("user", "w9") + THINKING), LAST_THOUGHT, None),
        (chats(turn("assistant", "w32", reasoning_content="w30")), BY_KEY, None),
        (chats(turn("assistant", 'w33 "w20" w22', tool_calls=[CALL], id="m-1")), TEMPLATE, None),
    ],
)
def test_content_that_the_template_leaves_out(tmp_path, mode, data, template, parts):
    ignored = ["unknown-tokens-trained"]
    built = sft(tmp_path, data, template)
    report = kit.train(built, ignore=ignored) if mode == "live" else trainguard.check(built, ignore=ignored)
    if parts is None:
        kit.quiet(report, DROPPED)
    else:
        finding = warning(report, DROPPED)
        assert finding.evidence["parts"] == parts
        assert ("from 'content' to 'reasoning_content'" in finding.fix) == (template is BY_KEY)


def test_messages_beside_the_users_own_tokens_are_not_judged(tmp_path):
    data = [row | tokens for row, tokens in zip(CALLING, kit.rows(), strict=True)]
    report = kit.train(sft(tmp_path, data))
    assert kit.loud(report) == [] and DROPPED not in report.checked and report.verdict == "pass"


def swapped(rows):
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]


BUILDS = {
    "no assistant turn": lambda folder: sft(folder, chats([])),
    "an empty answer": lambda folder: sft(folder, chats(turn("assistant", " "))),
    "prefers the opposite": lambda folder: dpo(folder, runs.pairs() + swapped(runs.pairs()), max_steps=1),
    "labelled desirable": lambda folder: dpo(folder, runs.thumbs(lambda at: True), method="KTO", max_steps=1),
    "desirable (1, -1)": lambda folder: dpo(folder, runs.thumbs(lambda at: 1 - at % 2 * 2), method="KTO", max_steps=1),
    "a stray row": lambda folder: sft(folder, chats([])[:1] + chats(turn("assistant", "w9"))),
    "a few disagreements": lambda folder: dpo(folder, runs.pairs() + swapped(runs.pairs()[:4]), max_steps=1),
    "imbalance": lambda folder: dpo(folder, runs.thumbs(lambda at: at < 30), method="KTO", max_steps=1),
}


@kit.both_ways
@pytest.mark.parametrize("name", BUILDS)
def test_rows_that_cannot_teach(tmp_path, mode, name):
    if runs.TRL_0 and name in ("prefers the opposite", "a few disagreements", "desirable (1, -1)"):
        pytest.skip("this TRL keeps no text of its pairs, and trains on neither of those labels")
    report = kit.judged(BUILDS[name](tmp_path), mode)
    if name in ("a stray row", "a few disagreements", "imbalance"):
        kit.quiet(report, "labels-degenerate")
    else:
        assert name in warning(report, "labels-degenerate").message


@kit.both_ways
@pytest.mark.parametrize(("long", "limit", "fires"), [(16, 32, True), (16, 64, False), (1, 32, False)])
def test_pairs_that_a_reward_trainer_drops(tmp_path, mode, long, limit, fires):
    data = [row | {"chosen": " w9" * 30 + " </s>"} if at < long else row for at, row in enumerate(runs.pairs())]
    net = kit.model("llama", transformers.AutoModelForSequenceClassification, num_labels=1)
    report = kit.judged(dpo(tmp_path, data, net, "Reward", {}, max_length=limit, max_steps=1), mode)
    if fires:
        finding = warning(report, "rows-dropped")
        assert "drops 16 of 32 rows" in finding.message and "set max_length to 42" in finding.fix
    else:
        kit.quiet(report, "rows-dropped")


@runs.needs_trl_1
@pytest.mark.parametrize(("limit", "fires"), [(16, True), (32, False)])
def test_answers_that_the_trainer_has_cut_are_named_at_the_start(tmp_path, limit, fires):
    data = [{"prompt": text, "completion": " w9" * 12 + " </s>"} for text in kit.texts()]
    report = kit.train(sft(tmp_path, data, max_length=limit))
    if fires:
        assert warning(report, "answers-truncated").step is None
    else:
        kit.quiet(report, "answers-truncated")
