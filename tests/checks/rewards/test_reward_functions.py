"""A reward function that fails is named in a check, and when it ends a run."""

import functools
import os
import socket

import pytest

import trainguard
from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import grpo, varied, warning

RULE = "reward-function-fails"


def by_argument(completions, solution, **_):
    return [0.0] * len(solution)


def by_keyword(completions, **columns):
    return [0.0] * len(columns["solution"])


def wants_text(completions, **_):
    return [float(text.strip() == "w7") for text in completions]


def wants_messages(completions, **_):
    return [float(turns[0]["content"] == "w7") for turns in completions]


def takes_no_more(completions):
    return [0.0] * len(completions)


def too_few(completions, **_):
    return [0.0, 1.0]


def returns_nothing(**_):
    pass


def misspelt(completions, **_):
    return [math_.sqrt(len(text)) for text in completions]  # noqa: F821


async def awaited(completions, solution, **_):
    return [0.0] * len(solution)


@kit.both_ways
@pytest.mark.parametrize(
    ("function", "chat", "text"),
    [
        (by_argument, False, "Rename the column 'answer' to 'solution'"),
        (by_keyword, False, "Rename the column 'answer' to 'solution'"),
        (wants_text, True, 'completion[-1]["content"]'),
        (wants_messages, False, "use the completion as a string"),
        (takes_no_more, False, "**kwargs"),
        (too_few, False, "one number, or None, for each completion"),
        (returns_nothing, False, "does not return a valid list"),
        (misspelt, False, "NameError"),
        pytest.param(awaited, False, "'solution'", marks=runs.needs_trl_1),
    ],
)
def test_a_failing_function_is_named(tmp_path, mode, function, chat, text):
    built = grpo(tmp_path, [varied, function], runs.prompts(chat))
    finding = kit.stopped(built) if mode == "live" else warning(trainguard.check(built), RULE)
    assert (finding.rule, finding.severity, finding.evidence["function"]) == (RULE, "error", function.__name__)
    assert text in finding.message + finding.fix and "test_reward_functions.py" in finding.location


@pytest.mark.quick
def test_the_exception_keeps_its_type(tmp_path):
    with pytest.raises(NameError, match=RULE):
        kit.train(grpo(tmp_path, [misspelt]))


@pytest.mark.quick
def test_a_working_function_is_quiet(tmp_path):
    kit.quiet(kit.train(grpo(tmp_path, max_steps=1), select=[RULE]), RULE)


def test_a_parser_that_fails_on_some_completions_is_a_warning(tmp_path):
    def fragile(completions, **_):
        return [float(text.split("w60")[1] == "") for text in completions]

    finding = warning(trainguard.check(grpo(tmp_path, [fragile])), RULE)
    assert finding.severity == "warning" and "test completion" in finding.message


class Stateful:
    __name__, calls = "stateful", 0

    def __call__(self, completions, trainer_state, answer, **_):
        self.calls += 1
        return [trainer_state.global_step / trainer_state.max_steps + each for each in answer]


def test_working_functions_pass_and_keep_their_state(tmp_path):
    stateful, bound = Stateful(), functools.partial(by_argument, solution=range(8))
    bound.__name__ = "bound"
    kit.quiet(trainguard.check(grpo(tmp_path, [stateful, bound, wants_messages], runs.prompts(chat=True))), RULE)
    assert stateful.calls == 0


def test_a_function_that_needs_what_a_check_lacks_is_skipped(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def judged(**_):
            socket.create_connection(server.getsockname())

        def keyed(**_):
            os.environ["THE_JUDGE_OF_THIS_TEST"]

        report = trainguard.check(grpo(tmp_path, [judged, keyed, varied]))
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert [entry.reason.split()[0] for entry in report.skipped if entry.rule == RULE] == ["judged", "keyed"]


def test_a_failing_reward_model_gets_a_fix_for_models(tmp_path):
    scorer = kit.classifier(num_labels=1, vocab_size=8)
    finding = kit.stopped(grpo(tmp_path, [scorer], parts={"reward_processing_classes": [kit.tokenizer()]}))
    assert finding.rule == RULE and "reward model's tokenizer" in finding.fix
