"""The rules that read a run's rollouts: each fault, its fix and its look-alikes."""

import itertools
import math

import pytest
import torch

import trainguard
from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import grpo, varied, warning, zero
from trainguard.engine.accounting import NO_INPUT


def by_round(values):
    """A reward function that calls `values(round, index)` for each completion."""
    rounds = itertools.count(1)

    def scripted(completions, **_):
        number = next(rounds)
        return [values(number, index) for index in range(len(completions))]

    return scripted


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_healthy_run_is_unchanged_and_makes_no_further_call(tmp_path, method):
    calls = []

    def build():
        calls.append(counts := {"rewards": 0, "generations": 0})

        def counted(**columns):
            counts["rewards"] += 1
            return varied(**columns)

        def generate(*args, **kwargs):
            counts["generations"] += 1
            return type(built.model).generate(built.model, *args, **kwargs)

        options = {"beta": 0.04, "num_iterations": 2, "gradient_accumulation_steps": 2}
        built = grpo(tmp_path, [counted], runs.prompts(chat=True), runs.saved_policy(), method=method, **options)
        built.model.generate = generate
        return built

    report = kit.assert_unchanged(build)
    assert calls == [{"rewards": 3, "generations": 3}] * 2
    assert {"reward-constant", "reward-nonfinite", "reference-mismatch", "token-id-out-of-range"} <= set(report.checked)
    assert [entry.rule for entry in report.skipped if entry.reason == NO_INPUT] == []


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_constant_reward_is_one_warning_at_the_end_of_a_short_run(tmp_path, method):
    built = grpo(tmp_path, [zero], method=method, max_steps=12)
    before = kit.outcome(built)[0]
    finding = warning(kit.train(built), "reward-constant")
    assert kit.outcome(built)[0] == before
    assert finding.step == 12 and "zero is always 0" in finding.message
    assert finding.evidence["completion"].startswith("w") and repr(finding.evidence["completion"]) in finding.message


@pytest.mark.parametrize(
    ("rewards", "args", "cause"),
    [
        ([varied], {"top_k": 1}, "same text, because top_k=1"),
        ([varied, varied], {"reward_weights": [1.0, -1.0]}, "cancel under the weights"),
        ([lambda answer, **_: list(map(float, answer))], {}, "differs between prompts"),
    ],
)
def test_the_cause_of_no_advantage(tmp_path, rewards, args, cause):
    assert cause in warning(kit.train(grpo(tmp_path, rewards, **args)), "reward-constant").message


def test_a_sparse_reward_is_quiet(tmp_path):
    sparse = by_round(lambda number, index: float(number % 9 == 4 and index == 0))
    kit.quiet(kit.train(grpo(tmp_path, [sparse], max_steps=24)), "reward-constant")


@pytest.mark.quick
@pytest.mark.parametrize(("first_success", "severities"), [(6, ["note"]), (99, ["note", "warning"])])
def test_a_hard_task_gets_no_warning_if_it_is_solved_later(tmp_path, first_success, severities):
    logged = []
    late = by_round(lambda number, index: float(number >= first_success and index == 0))
    guard = trainguard.TrainGuardCallback()
    guard.on_finding = logged.append
    grpo(tmp_path, [late], parts={"callbacks": [guard]}, max_completion_length=2).train()
    assert [finding.severity for finding in logged if finding.rule == "reward-constant"] == severities
    assert kit.only(guard.report, "reward-constant").severity == severities[-1]
    assert kit.loud(guard.report) == ["reward-constant"] * ("warning" in severities)
    assert "reward-constant" in guard.report.checked


def overlong(completion_ids, **_):
    return [-1.0 if len(ids) > 99 else 0.0 for ids in completion_ids]


def test_one_function_that_never_varies(tmp_path):
    report = kit.train(grpo(tmp_path, [varied, zero, by_round(lambda *_: -1.0)]))
    note, negative = report.findings
    assert (note.severity, negative.severity) == ("note", "warning")
    assert "zero has no effect on training: it returned 0" in note.message and "returned -1" in negative.message
    assert note.location.endswith(kit.line_of(zero, "def"))


def test_a_saturated_format_a_penalty_and_a_function_that_is_only_logged_are_quiet(tmp_path):
    rewards = [varied, by_round(lambda *_: 1.0), overlong, zero]
    kit.quiet(kit.train(grpo(tmp_path, rewards, reward_weights=[1.0, 1.0, 1.0, 0.0])), "reward-constant")


@pytest.mark.quick
@pytest.mark.parametrize("value", [math.inf, 5.0])
def test_an_infinite_reward(tmp_path, value):
    reward = by_round(lambda number, index: value if index == 5 else float(index))
    report = kit.train(grpo(tmp_path, [reward], max_steps=1), ignore=["nonfinite-update"])
    if value == math.inf:
        finding = warning(report, "reward-nonfinite")
        assert "returned inf" in finding.message and len(finding.rows) == 1
    else:
        kit.quiet(report, "reward-nonfinite")


@pytest.mark.parametrize(("value", "text"), [(None, "only None or NaN"), (math.nan, "only None")])
def test_rewards_that_are_not_numbers(tmp_path, value, text):
    reward = by_round(lambda number, index: value if index == 5 else float(index))
    guard = kit.guard(built := grpo(tmp_path, [reward], max_steps=1), ignore=["nonfinite-update"])
    built.train()
    finding = warning(guard.report, "reward-nonfinite")
    assert text in finding.message and len(finding.rows) == 1


def test_none_from_a_function_that_does_not_apply_is_quiet(tmp_path):
    some = by_round(lambda number, index: None if index < 4 else float(index))
    kit.quiet(kit.train(grpo(tmp_path, [varied, some, by_round(lambda *_: None)])), "reward-nonfinite")


@pytest.mark.quick
@pytest.mark.parametrize("masked", [True, False])
def test_truncated_completions_are_a_fault_if_they_are_masked(tmp_path, masked):
    endless = {"min_new_tokens": 4, "suppress_tokens": [kit.PAD]}
    built = grpo(tmp_path, mask_truncated_completions=masked, generation_kwargs=endless, max_steps=5)
    report = kit.train(built)
    if masked:
        assert warning(report, "completions-truncated").step == 5
    else:
        kit.quiet(report, "completions-truncated")


def test_generation_that_goes_on_after_the_end_of_the_turn(tmp_path):
    runs_on = {"eos_token_id": 63, "sequence_bias": [[[kit.EOS], 5.0], [[7], 4.0]], "max_new_tokens": 8}
    built = grpo(tmp_path, generation_kwargs=runs_on)
    built.eos_token_ids, built.eos_token_id = [63], 63
    assert "does not stop at '</s>'" in warning(kit.train(built), "completions-truncated").message


def correct_until(last):
    rounds = itertools.count(1)

    def correct(answer, **_):
        is_solved = next(rounds) <= last
        return [float(is_solved and index % 4 > 0) for index, _ in enumerate(answer)]

    return correct


@pytest.mark.parametrize("last", [5, 99])
def test_a_reward_that_is_given_up_for_another(tmp_path, last):
    form = by_round(lambda number, index: float(index % 4 == 0 or (number > 5 and index % 4 < 3)))
    built = grpo(tmp_path, [correct_until(last), form], per_device_train_batch_size=16, max_steps=15)
    report = kit.train(built)
    if last == 5:
        assert "from 0.75 to 0 while scripted has risen" in warning(report, "reward-collapses").message
    else:
        kit.quiet(report, "reward-collapses")


@pytest.mark.quick
@pytest.mark.parametrize("lenient", [True, False])
def test_one_completion_that_is_rewarded_for_every_answer(tmp_path, lenient):
    def mentions(completions, answer, **_):
        wanted = [f"w{10 + each}" for each in answer]
        return [
            float(word in text if lenient else text.startswith(word))
            for text, word in zip(completions, wanted, strict=True)
        ]

    def generate(input_ids, **kwargs):
        """The policy learns at once to list all the answers."""
        rest = torch.randint(10, 14, (len(input_ids), 1)).repeat(1, 4)
        if built.state.global_step > 1:
            rest[1:] = torch.arange(10, 14)
        return torch.cat([input_ids, rest], 1)

    built = grpo(tmp_path, [mentions], max_steps=6)
    built.model.generate = generate
    report = kit.train(built)
    if lenient:
        message = warning(report, "reward-hacked").message
        assert "'w10 w11 w12 w13', which gets the top reward of 1 for" in message
        assert "different values of the 'answer' column" in message
    else:
        kit.quiet(report, "reward-hacked")


def sampler(temperature=1.0, stale=False):
    """Samples with the policy's own passes, and returns their log probabilities."""
    first = runs.policy(initializer_range=0.5)

    @torch.no_grad()
    def rollout(prompts, trainer):
        found = {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": [], "logprobs": []}
        for prompt in found["prompt_ids"]:
            ids, log_probabilities = list(prompt), []
            for _ in range(3):
                logits = (first if stale else trainer.model)(torch.tensor([ids])).logits[0, -1] / temperature
                ids.append(torch.multinomial(logits.softmax(0), 1).item())
                log_probabilities.append(logits.log_softmax(0)[ids[-1]].item())
            found["completion_ids"].append(ids[len(prompt) :])
            found["logprobs"].append(log_probabilities)
        return found

    return rollout


@runs.needs_trl_1
@pytest.mark.parametrize(
    ("options", "cause"), [({}, None), ({"temperature": 0.3}, "temperature"), ({"stale": True}, "stale")]
)
def test_a_sampler_that_is_not_the_policy(tmp_path, options, cause):
    net, parts = runs.policy(initializer_range=0.5), {"rollout_func": sampler(**options)}
    built = grpo(tmp_path, net=net, parts=parts, learning_rate=0.03, lr_scheduler_type="constant")
    report = kit.train(built)
    kit.quiet(report, "sampler-mismatch")
    notes = [finding.message for finding in report.findings if finding.rule == "sampler-mismatch"]
    assert [cause in note for note in notes] == ([True] if cause else [])


def test_the_page_plots_the_rewards_and_shows_the_extreme_completions_as_text(tmp_path):
    data = [{"prompt": f"{text} <script>"} for text in kit.texts()]
    kit.train(grpo(tmp_path, [varied, overlong], data))
    page = (kit.run_folder(tmp_path) / "report.html").read_text()
    titles = "Reward: varied", "Reward: overlong", "Groups with no advantage", "Completion length"
    assert [title for title in titles if f'aria-label="{title}"' not in page] == []
    best, worst = page.split("highest and lowest rewards")[1].split("<h2>")[0].split("Lowest reward")
    assert "<b>6</b>" in best and "<b>0</b>" in worst and "<b>0</b>" not in best
    assert "limit 4" in page and "&lt;script&gt;" in best and "<script>" not in page


def test_a_check_leaves_the_rollouts_to_the_run(tmp_path):
    report = trainguard.check(grpo(tmp_path, [zero]))
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert "reward-constant" in {entry.rule for entry in report.skipped}
