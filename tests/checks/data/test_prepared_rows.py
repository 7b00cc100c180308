"""What the chat template and the trainer remove from chat and preference data."""

import pytest
import transformers

import trainguard
from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import TEMPLATE, chats, dpo, sft, turn, warning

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
    report = kit.judged(sft(tmp_path, data, template), mode, ignore=["unknown-tokens-trained"])
    if parts is None:
        kit.quiet(report, DROPPED)
    else:
        finding = warning(report, DROPPED)
        assert finding.evidence["parts"] == parts
        assert ("from 'content' to 'reasoning_content'" in finding.fix) == (template is BY_KEY)


def cutting_at(marker):
    return TEMPLATE.replace("m.content", f"m.content.split('{marker}')[-1]")


@pytest.mark.parametrize(
    ("answer", "template", "dropped"),
    [
        pytest.param("[THINK] w30 w31 [/THINK] w32", cutting_at("[/THINK]"), "w30 w31", marks=pytest.mark.quick),
        ("<|channel|>analysis<|message|>w30 w31 w33<|end|>w32", cutting_at("<|end|>"), "w30 w31 w33"),
        ("w30 w31 w33 w34 w35 Final answer: w32", cutting_at("Final answer:"), "w30 w31 w33"),
        pytest.param("[THINK] w30 w31 [/THINK] w32", TEMPLATE, None, marks=pytest.mark.quick),
        ("[THINK] [/THINK] w32", cutting_at("[/THINK]"), None),
        ("[THINK] w30 w31 [/THINK] w32", LAST_THOUGHT.replace("</think>", "[/THINK]"), None),
        ("[THINK] w30 w31 [/THINK] w32", TEMPLATE.replace("m.content", "m.content.replace('[/THINK]', 'w7')"), None),
        ('w30 "w31" w32', TEMPLATE.replace("m.content", "m.content | tojson"), None),
        ("Assistant: w32", TEMPLATE.replace("m.content", "m.content.replace('Assistant:', '')"), None),
    ],
)
def test_reasoning_that_is_cut_off_at_any_marker(tmp_path, answer, template, dropped):
    data = chats(turn("assistant", "w32"))[:3] + chats(turn("assistant", answer))
    report = kit.train(sft(tmp_path, data, template), select=["data"])
    if dropped:
        finding = warning(report, DROPPED)
        assert finding.evidence == {"parts": ["reasoning"], "source_row": 3} and dropped in finding.message
    else:
        kit.quiet(report, DROPPED)


@pytest.mark.quick
@pytest.mark.parametrize("role", ["gpt", "assistant"])
def test_a_role_that_the_template_leaves_out_is_reported_once(tmp_path, role):
    template = TEMPLATE.replace("m in messages", "m in messages if m.role != 'gpt'")
    report = kit.train(sft(tmp_path, chats(turn(role, "w30 w31")), template), select=["chat-role-unknown", DROPPED])
    if role == "gpt":
        assert "leaves out the text of 'gpt'" in warning(report, "chat-role-unknown").message
    else:
        kit.quiet(report, "chat-role-unknown")


def test_messages_beside_pretokenized_ids_are_not_judged(tmp_path):
    data = [row | tokens for row, tokens in zip(CALLING, kit.rows(), strict=True)]
    report = kit.train(sft(tmp_path, data))
    assert kit.loud(report) == [] and report.verdict == "pass"
    assert DROPPED in {entry.rule for entry in report.not_applicable}


@pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])
@pytest.mark.parametrize(("long", "limit", "fires"), [(16, 32, True), (16, 64, False), (1, 32, False)])
def test_pairs_that_a_reward_trainer_drops(tmp_path, mode, long, limit, fires):
    data = [row | {"chosen": " w9" * 30 + " </s>"} if index < long else row for index, row in enumerate(runs.pairs())]
    net = kit.model("llama", transformers.AutoModelForSequenceClassification, num_labels=1)
    built = dpo(tmp_path, data, net, "Reward", {}, max_length=limit, max_steps=1)
    report = kit.judged(built, mode)
    if fires:
        finding = warning(report, "rows-dropped")
        assert "drops 16 of 32 rows" in finding.message and "Set max_length to 42" in finding.fix
    else:
        kit.quiet(report, "rows-dropped")


@pytest.mark.quick
@runs.needs_trl_1
@pytest.mark.parametrize(("limit", "fires"), [(16, True), (32, False)])
def test_answers_that_the_trainer_has_truncated_are_reported_at_the_start(tmp_path, limit, fires):
    data = [{"prompt": text, "completion": " w9" * 12 + " </s>"} for text in kit.texts()]
    report = kit.train(sft(tmp_path, data, max_length=limit))
    if fires:
        assert warning(report, "answers-truncated").step is None
    else:
        kit.quiet(report, "answers-truncated")


def with_long_prompts(count):
    return [{"prompt": " w7 w8" * (10 if row < count else 1), "completion": " w9 w10 </s>"} for row in range(32)]


@runs.needs_trl_1
def test_most_answers_lost_is_an_error_in_a_run_as_in_a_check(tmp_path):
    built = sft(tmp_path, with_long_prompts(17), max_length=16)
    checked = kit.only(trainguard.check(built), "answers-truncated")
    live = kit.stopped(built)
    assert (live.rule, live.message, checked.severity) == ("answers-truncated", checked.message, "error")
    assert live.message.endswith("in 17 of 32 rows (53%), and 17 of them lose the whole answer")
    assert built.state.global_step == 0


@runs.needs_trl_1
def test_half_of_the_answers_lost_does_not_stop_a_run(tmp_path):
    warning(kit.train(sft(tmp_path, with_long_prompts(16), max_length=16)), "rows-dropped")


@runs.needs_trl_1
@pytest.mark.parametrize(("ending", "skips"), [([kit.PAD] * 2, False), ([7, 8], True)], ids=["padded", "own filter"])
def test_rows_without_targets_that_the_limit_has_not_cut_are_no_error(tmp_path, ending, skips):
    ids = [*range(10, 24), *ending]
    data = [{"input_ids": ids, "labels": [-100] * 16 if row < 20 else ids} for row in range(32)]
    built = sft(tmp_path, data, max_length=16, dataset_kwargs={"skip_prepare_dataset": skips})
    if skips:
        built.train_dataset = built.train_dataset.select(range(20, 32))
    assert kit.train(built, select=["answers-truncated"]).verdict == "pass"
