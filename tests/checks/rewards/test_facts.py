"""Each message and threshold of the rewards family, on hand-built facts."""

from dataclasses import replace
from math import inf, isfinite, isnan, nan
from types import SimpleNamespace

import pytest

from tests.checks import judging
from trainguard.checks.rewards.facts import (
    ChosenLikelihood,
    LastRound,
    Reference,
    RewardFailure,
    RewardFunction,
    Rollouts,
    SamplerGap,
    Sampling,
)
from trainguard.core.facts.setup import Hyperparameters, Setup, TokenizerFacts

GRPO = Setup(generates=True, has_rewards=True)
ACCURACY = RewardFunction("accuracy_reward", 1.0, "train.py:12", ("answer",))
FORMAT = RewardFunction("format_reward", 1.0, "train.py:20")
SAMPLING = Sampling(limit=256, masks_truncated=False, greedy_setting=None, resumed=False)
GROUP_SIZE = 4
VARIED, ZEROS = [1.0, 0.0, 0.0, 1.0], [0.0] * 4


def batch(*columns, functions=(ACCURACY, FORMAT), groups=4, **fields):
    """One round. Each column has the rewards of one function, and is repeated to fill the groups."""
    count, functions = groups * GROUP_SIZE, functions[: len(columns)]
    rewards = [[column[index % len(column)] for column in columns] for index in range(count)]
    weighted = [[r * f.weight for r, f in zip(row, functions, strict=True) if not isnan(r)] for row in rewards]
    totals = [sum(row or [nan]) for row in weighted]
    by_group = [totals[start : start + GROUP_SIZE] for start in range(0, count, GROUP_SIZE)]
    comparable = [group for group in by_group if isfinite(sum(group))]
    defaults = {
        "round_number": 1,
        "functions": functions,
        "sampling": SAMPLING,
        "group_size": GROUP_SIZE,
        "rewards": rewards,
        "totals": totals,
        "means": [sum(column) / count for column in zip(*rewards, strict=True)],
        "comparable_groups": len(comparable),
        "varying_groups": sum(len(set(group)) > 1 for group in comparable),
        "all_finite": isfinite(sum(map(sum, rewards))),
        "truncated_share": 0.0,
        "completions": [f"The answer is {index}." for index in range(count)],
        "local_offset": 0,
        "local_ids": [[7, 8, 9]] * count,
        "local_rows": [{"answer": "ABCD"[index // GROUP_SIZE % 4]} for index in range(count)],
        "local_row_numbers": tuple(index // GROUP_SIZE for index in range(count)),
    }
    return Rollouts(**defaults | fields)


def numbered(batches, *, ends=False):
    facts = [replace(each, round_number=number) for number, each in enumerate(batches, 1)]
    return [*facts, LastRound(facts[-1])] if ends else facts


def found(rule, batches, *, ends=False, setup=GRPO):
    return judging.found(rule, *numbered(batches, ends=ends), setup=setup)


def assert_quiet(rule, batches, *, ends=False):
    judging.assert_quiet(rule, *numbered(batches, ends=ends), setup=GRPO)


def assert_says(finding, severity, start, *parts):
    assert (finding.severity, finding.message[: len(start)]) == (severity, start)
    assert [part for part in parts if part not in f"{finding.message} {finding.fix}"] == []


@pytest.mark.parametrize("rule", ["reward-constant", "reward-hacked", "reward-function-fails", "sampler-mismatch"])
def test_a_trainer_without_reward_functions_is_not_applicable(rule):
    reasons = {entry.rule: entry.reason for entry in judging.judge(rule).not_applicable}
    assert reasons[rule] == "the trainer calls no reward functions"


CONSTANT = "reward-constant"
NOTHING = "The policy learns nothing"
SAME_TEXT = {"completions": ["The answer is 4."] * 16}


@pytest.mark.parametrize(
    ("flat", "cause"),
    [
        (batch(ZEROS), "the reward of accuracy_reward is always 0."),
        (batch(ZEROS, truncated_share=0.89), "is always 0."),
        (batch(ZEROS, truncated_share=0.91), "91% of the completions are truncated at the limit of 256 tokens"),
        (batch([0.0] * 4 + [1.0] * 4), "differs between prompts, but never between the completions of one prompt"),
        (batch([1.0, 0.0], [0.0, 1.0]), "vary, but cancel under the weights [1.0, 1.0]"),
        (batch(ZEROS, **SAME_TEXT), "the same text, because the policy is almost deterministic"),
    ],
)
def test_what_may_be_a_sparse_reward_is_a_note_until_the_run_ends(flat, cause):
    assert_quiet(CONSTANT, [flat] * 4)
    assert_says(found(CONSTANT, [flat] * 5), "note", "The policy has had nothing to learn from so far", cause)
    assert_says(found(CONSTANT, [flat] * 6, ends=True), "warning", NOTHING, cause, "first 6 generation batches")


GREEDY = replace(SAMPLING, greedy_setting="top_k=1")


@pytest.mark.parametrize(
    ("flat", "cause"),
    [
        (batch(ZEROS, sampling=GREEDY, **SAME_TEXT), "the same text, because top_k=1 leaves no randomness"),
        (batch(VARIED, VARIED, functions=(ACCURACY, replace(FORMAT, weight=-1.0))), "cancel under the weights"),
    ],
)
def test_a_setting_that_explains_it_is_a_warning_after_five_batches(flat, cause):
    assert_quiet(CONSTANT, [flat] * 4)
    assert_says(found(CONSTANT, [flat] * 5), "warning", NOTHING, cause)
    assert found(CONSTANT, [flat] * 70, ends=True).count == 1


@pytest.mark.parametrize(("identical", "severity"), [(9, "warning"), (8, "note")])
def test_greedy_sampling_is_the_cause_if_nine_groups_in_ten_are_identical(identical, severity):
    texts = ["Four."] * 4 * identical + ["Four.", "4", "Five.", "5"] * (10 - identical)
    assert found(CONSTANT, [batch(ZEROS, groups=10, sampling=GREEDY, completions=texts)] * 5).severity == severity


@pytest.mark.parametrize(
    ("rounds", "groups", "severity"), [(19, 16, "note"), (20, 16, "warning"), (63, 4, "note"), (64, 4, "warning")]
)
def test_a_streak_is_conclusive_after_20_batches_and_256_prompts_and_is_never_withdrawn(rounds, groups, severity):
    flat = [batch(ZEROS, groups=groups)] * rounds
    assert found(CONSTANT, flat).severity == severity
    assert found(CONSTANT, [*flat, batch(VARIED)], ends=True).severity == severity


def test_a_run_of_three_batches_is_judged_at_its_end():
    assert_quiet(CONSTANT, [batch(ZEROS)] * 2, ends=True)
    assert_says(found(CONSTANT, [batch(ZEROS)] * 3, ends=True), "warning", NOTHING)


def test_rewards_that_stop_varying():
    assert_quiet(CONSTANT, [batch(VARIED), *[batch(ZEROS, groups=16)] * 19], ends=True)
    assert_says(found(CONSTANT, [batch(VARIED), *[batch(ZEROS, groups=16)] * 20]), "warning", NOTHING, "last 20")
    solved = found(CONSTANT, [batch(VARIED), *[batch([1.0], groups=16)] * 20])
    assert_says(solved, "note", "The policy has stopped learning: the rewards have settled at 1")
    resumed = batch([1.0], sampling=replace(SAMPLING, resumed=True))
    assert_says(found(CONSTANT, [resumed] * 5, ends=True), "note", "The policy has stopped learning")


@pytest.mark.parametrize("name", ["accuracy_reward", "length_penalty"])
@pytest.mark.parametrize(
    ("value", "severity", "text"),
    [(-1.0, "warning", "returned -1"), (0.0, "note", "function is a penalty"), (nan, "note", "None or NaN")],
)
def test_one_constant_function_is_judged_by_its_value_and_not_its_name(name, value, severity, text):
    each = batch([value], VARIED, functions=(replace(ACCURACY, name=name, columns=()), FORMAT), groups=16)
    assert_quiet(CONSTANT, [each] * 19)
    assert_says(found(CONSTANT, [each] * 20), severity, f"The reward function {name} has no effect", text)
    assert found(CONSTANT, [each] * 3, ends=True).severity == severity


@pytest.mark.parametrize(("weight", "severity"), [(1.0, "warning"), (-1.0, "note")])
def test_a_reward_that_reads_the_answer_and_is_never_earned(weight, severity):
    each = batch(ZEROS, VARIED, functions=(replace(ACCURACY, weight=weight), FORMAT), groups=16)
    assert_says(found(CONSTANT, [each] * 20), severity, "The reward function accuracy_reward has no effect")


@pytest.mark.parametrize(("value", "weight"), [(1.0, 1.0), (-1.0, -1.0), (0.0, 0.0)])
def test_a_learned_or_unweighted_function_is_quiet(value, weight):
    assert_quiet(
        CONSTANT, [batch(VARIED, [value], functions=(ACCURACY, replace(FORMAT, weight=weight)))] * 5, ends=True
    )


TRUNCATED = "completions-truncated"


def masked(share):
    return batch(VARIED, truncated_share=share, sampling=replace(SAMPLING, masks_truncated=True))


def test_truncated_completions_that_are_masked():
    assert_says(found(TRUNCATED, [masked(0.91)] * 5), "warning", "Almost nothing is trained", "91%", "256 tokens")
    assert_quiet(TRUNCATED, [masked(0.89)] * 5)
    assert_quiet(TRUNCATED, [masked(1.0)] * 4)
    assert_quiet(TRUNCATED, [masked(1.0)] * 2, ends=True)
    assert found(TRUNCATED, [masked(1.0)] * 3, ends=True).severity == "warning"


def test_the_warning_about_truncation_becomes_a_note_below_45_percent():
    assert found(TRUNCATED, [masked(1.0)] * 5 + [masked(0.46)] * 5).severity == "warning"
    recovered = found(TRUNCATED, [masked(1.0)] * 5 + [masked(0.44)] * 5)
    assert_says(recovered, "note", "Completions are no longer truncated")


def test_generation_that_continues_after_the_end_of_turn_token():
    source = SimpleNamespace(convert_ids_to_tokens=lambda _: "<|im_end|>")
    setup = replace(GRPO, tokenizer=TokenizerFacts(64, 0, 1, frozenset({2}), {}, frozenset(), source))
    finding = found(TRUNCATED, [batch(VARIED, truncated_share=1.0, local_ids=[[7, 2, 9]] * 16)] * 5, setup=setup)
    assert_says(finding, "warning", "Generation does not stop at '<|im_end|>'", "eos_token_id")


def test_truncated_completions_that_are_not_masked():
    always = [batch(VARIED, truncated_share=1.0)] * 5
    assert_quiet(TRUNCATED, always)
    unrewarded = found(TRUNCATED, [batch(ZEROS, truncated_share=1.0)] * 5)
    assert_says(unrewarded, "note", "The reward functions see almost only truncated answers")
    learned = found(TRUNCATED, [batch(VARIED, truncated_share=0.44)] * 5 + always)
    assert_says(learned, "note", "The policy has learned not to stop", "up from 44%")
    assert_quiet(TRUNCATED, [batch(VARIED, truncated_share=0.46)] * 5 + always)


COLLAPSES = "reward-collapses"
EARNED = [batch([0.8], [0.2])] * 5


def test_one_reward_is_given_up_for_another():
    finding = found(COLLAPSES, EARNED + [batch([0.19], [1.0])] * 10)
    assert_says(finding, "warning", "The policy has given up one reward for another", "from 0.8 to 0.19")
    assert_quiet(COLLAPSES, EARNED + [batch([0.21], [1.0])] * 10)


def test_all_rewards_collapse():
    batches = [batch([1.0])] * 5 + [batch(ZEROS)] * 5
    assert_says(found(COLLAPSES, batches), "warning", "The policy has collapsed", "no other reward has risen")
    setup = replace(GRPO, hyperparameters=Hyperparameters(rate=0.05, adam=True))
    assert_says(found(COLLAPSES, batches, setup=setup), "warning", "The policy has collapsed", "0.05 is too high")


def test_a_collapse_must_cost_20_expected_successes():
    half = [batch(VARIED)] * 5
    assert_quiet(COLLAPSES, half + [batch(ZEROS)] * 9)
    assert found(COLLAPSES, half + [batch(ZEROS)] * 10).severity == "warning"


def test_a_collapse_becomes_a_note_once_half_of_the_reward_is_back():
    collapsed = [batch([1.0])] * 5 + [batch(ZEROS)] * 5
    assert found(COLLAPSES, collapsed + [batch([0.49])] * 5).severity == "warning"
    assert_says(found(COLLAPSES, collapsed + [batch([0.5])] * 5), "note", "The reward accuracy_reward has recovered")


def test_a_signed_reward_and_a_bonus_that_gives_way_are_no_collapse():
    assert_quiet(COLLAPSES, [batch([1.0, 1.0, 1.0, -1.0])] * 5 + [batch(ZEROS)] * 20)
    assert_quiet(COLLAPSES, [batch([0.1], [0.5])] * 5 + [batch([0.9], ZEROS)] * 20)


HACKED = "reward-hacked"


def hacked(same=16, rewarded=16, answers="ABCD"):
    texts = ["A, B, C or D"] * same + [f"It is {index}" for index in range(16 - same)]
    rows = [{"answer": answers[index % len(answers)]} for index in range(16)]
    return batch([1.0] * rewarded + [0.0] * (16 - rewarded), completions=texts, local_rows=rows)


@pytest.mark.parametrize("last", [hacked(), hacked(same=12), hacked(rewarded=12), hacked(answers="ABC")])
def test_one_completion_is_rewarded_for_every_answer(last):
    finding = found(HACKED, [batch(VARIED), last, last])
    assert_says(finding, "warning", "The policy exploits the reward function accuracy_reward", "'A, B, C or D'")
    assert finding.count == 1


@pytest.mark.parametrize("last", [hacked(same=11), hacked(rewarded=11), hacked(answers="AB")])
def test_just_below_each_limit_is_no_hack(last):
    assert_quiet(HACKED, [batch(VARIED), last])


def test_a_reward_that_was_always_high_and_a_penalty_are_no_hack():
    assert_quiet(HACKED, [hacked()] * 2)
    assert_quiet(HACKED, [batch([-1.0, 0.0]), hacked(rewarded=0)])


def test_functions_that_read_no_column_cannot_be_judged_for_hacking():
    report = judging.judge(HACKED, batch(VARIED, functions=(FORMAT,)), setup=GRPO)
    assert {each.rule: each.reason for each in report.not_applicable}[HACKED].endswith("reads a dataset column")


def test_nonfinite_rewards():
    rule = "reward-nonfinite"
    infinite = found(rule, [batch([0.5] * 15 + [-inf])])
    assert_says(infinite, "warning", "Infinite reward: accuracy_reward returned -inf for 1 of 16")
    assert infinite.rows == (3,)
    assert_says(found(rule, [batch([nan, 1.0], [nan, 0.0])]), "warning", "Some completions have no reward: 8 of 16")
    assert_quiet(rule, [batch([nan, 1.0], [0.0, nan])])


COLUMNS = ("prompt", "answer", "level")
NO_SOLUTION = "TypeError: accuracy_reward() missing 1 required positional argument: 'solution'"
NO_INDEX = "TypeError: string indices must be integers, not 'str'"


@pytest.mark.parametrize(
    ("error", "fields", "problem", "fix"),
    [
        (NO_SOLUTION, {"missing": ("solution",), "columns": COLUMNS}, "needs a column", "Add the column 'solution'"),
        (NO_SOLUTION, {"missing": ("solution",), "columns": COLUMNS[:2]}, "needs a column", "Rename the column 'ans"),
        ("TypeError", {"missing": ("completion",), "columns": COLUMNS}, "has an argument", "Rename the argument"),
        (
            "AttributeError: 'list' object has no attribute 'strip'",
            {"wrong_form": True, "gets_messages": True},
            "expects each completion to be a string",
            'completion[-1]["content"]',
        ),
        (NO_INDEX, {"wrong_form": True}, "expects each completion to be a list", "use the completion as a string"),
        (NO_INDEX, {"wrong_form": True, "source": "library"}, "expects each completion to be a list", "Convert"),
        (
            "TypeError: accuracy_reward() got an unexpected keyword argument 'prompts'",
            {"source": "result"},
            "does not accept all the arguments",
            "**kwargs",
        ),
        ("TypeError: 'float' object is not iterable", {"source": "result"}, "does not return a valid", "one number"),
        ("NameError: name 're' is not defined", {}, "fails: NameError", "Correct the function"),
    ],
)
def test_a_reward_function_that_fails(error, fields, problem, fix):
    failure = RewardFailure("accuracy_reward", error, "train.py:12", **fields)
    finding = judging.found("reward-function-fails", failure, setup=GRPO)
    assert_says(finding, "error", f"The reward function accuracy_reward {problem}", fix)


def test_a_fragile_parser_and_a_reward_model_that_fail():
    parser = RewardFailure("boxed", "IndexError: list index out of range", "train.py:12", completion="I am not sure.")
    finding = judging.found("reward-function-fails", parser, setup=GRPO)
    assert_says(finding, "warning", "The reward function boxed fails on the test completion 'I am not sure.'")
    model = RewardFailure("deberta-rm", "IndexError: index out of range in self", None, source="model")
    finding = judging.found("reward-function-fails", model, setup=GRPO)
    assert_says(finding, "error", "The reward model deberta-rm fails", "reward_processing_classes")


REFERENCE = "reference-mismatch"
WEIGHT = "model.layers.0.mlp.up_proj.weight"
DIFFERS = "The reference model differs from the policy before the first update"


@pytest.mark.parametrize(
    ("reference", "severity", "start", "text"),
    [
        (Reference("model", shared=WEIGHT), "warning", "The reference model is not frozen", WEIGHT),
        (Reference("model", differing=WEIGHT, gap=0.4), "warning", DIFFERS, "0.4 nats per token, and their weights"),
        (Reference("model", differing=WEIGHT, names=("out/sft", "Qwen/Qwen3-4B")), "note", DIFFERS, "Qwen/Qwen3-4B"),
        (Reference("adapter off", gap=0.4), "warning", DIFFERS, "Merge the adapter"),
        (Reference("stored", gap=0.4), "warning", DIFFERS, "stored in the dataset"),
    ],
)
def test_a_reference_that_is_not_a_frozen_copy(reference, severity, start, text):
    assert_says(judging.found(REFERENCE, reference), severity, start, text)


@pytest.mark.parametrize(("precision", "noise"), [("full", 0.001), ("half", 0.05), ("quantized", 0.25)])
def test_the_noise_that_each_precision_may_have(precision, noise):
    judging.assert_quiet(REFERENCE, Reference("model", gap=noise, precision=precision))
    assert_says(judging.found(REFERENCE, Reference("model", gap=1.1 * noise, precision=precision)), "warning", DIFFERS)


CHOSEN = "chosen-likelihood-falls"


@pytest.mark.parametrize(
    ("reference", "tokens", "limit"),
    [(-100, 50, -150), (-20, 2, -28), (-4, 50, -12), (-1, 50, -4)],
    ids=["1 nat per token", "8 nats per answer", "3 times the loss", "3 nats per answer"],
)
def test_the_drop_of_the_chosen_answers(reference, tokens, limit):
    judging.assert_quiet(CHOSEN, ChosenLikelihood(limit + 0.1, reference, tokens, 8))
    finding = judging.found(CHOSEN, ChosenLikelihood(limit, reference, tokens, 8))
    assert_says(finding, "warning", "The chosen answers have become far less likely", "Add a supervised loss")


@pytest.mark.parametrize(
    ("rate", "adapter", "fix"),
    [(1e-5, False, "about 5e-7"), (9e-6, False, None), (2e-4, True, "about 1e-5"), (1e-4, True, None)],
)
def test_a_high_learning_rate_is_named_as_the_cause_of_the_drop(rate, adapter, fix):
    setup = Setup(hyperparameters=Hyperparameters(rate=rate, adam=True, adapter=adapter))
    finding = judging.found(CHOSEN, ChosenLikelihood(-240, -100, 50, 8), setup=setup)
    assert ("is too high" in finding.message) == bool(fix) and (fix or "Add a supervised loss") in finding.fix


@pytest.mark.parametrize(
    ("gaps", "start"),
    [
        ([0.21, 0.21], "Completions seem to be generated with another model, prompt or temperature"),
        ([0.1, 0.3, 0.4], "Completions seem to be generated with another model"),
        ([0.09, 0.3, 0.4], "Completions seem to be generated with stale weights"),
    ],
)
def test_a_sampler_that_differs_is_a_note(gaps, start):
    assert_says(judging.found("sampler-mismatch", *map(SamplerGap, gaps), setup=GRPO), "note", start)


@pytest.mark.parametrize("gaps", [[0.2, 0.2], [0.9, 0.02, 0.9]])
def test_a_small_or_single_gap_is_quiet(gaps):
    judging.assert_quiet("sampler-mismatch", *map(SamplerGap, gaps), setup=GRPO)
