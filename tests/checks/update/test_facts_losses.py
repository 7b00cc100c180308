"""The rules about the loss, on hand-built facts."""

import random
from math import inf, log, nan

import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.update.facts.losses import AccumulatedLoss, FirstLosses, LossHistory, LossInput, StepLosses
from trainguard.checks.update.facts.nonfinite import DroppedStep, NonfiniteOrigin, NonfiniteStep, SkippedSteps
from trainguard.checks.update.facts.weights import Displacement, PlannedUpdates
from trainguard.core.facts.batch import Batch, Column
from trainguard.core.facts.setup import Hyperparameters, ModelFacts, Setup
from trainguard.core.facts.supervision import Supervision

CUSTOM = "train.py:41"
HALF = ("model.embed_tokens.weight", "lm_head.weight")


def job(custom_loss=None, model=None, **settings):
    given = Hyperparameters(**{"rate": 2e-5, "adam": True, "epsilon": 1e-8, "shuffled": True} | settings)
    return Setup(model or ModelFacts(), custom_loss=custom_loss, hyperparameters=given)


def steps(losses):
    return StepLosses([(step, loss, (2 * step, 2 * step + 1)) for step, loss in enumerate(losses, 1)])


def assert_not_applicable(rule, *facts, setup, reason):
    report = judge(rule, *facts, setup=setup)
    assert report.findings == []
    assert reason in {entry.rule: entry.reason for entry in report.not_applicable}[rule]


CHANCE, GPT2 = "first-loss-at-chance", job(model=ModelFacts(vocabulary=50257))


@pytest.mark.parametrize(
    ("causes", "said", "fix"),
    [
        ({"tokenizer_matches": False}, "different vocabulary", "Load the tokenizer"),
        ({"unloaded": ("transformer.h.0.mlp.c_fc.weight",)}, "not loaded, and are random", "saved config"),
        ({"changed_keys": ("activation_function",)}, "differs from the checkpoint's in activation", "activation"),
        ({"random_adapter": True}, "random lora_B", "init_lora_weights=True"),
        ({"tokenizer_matches": True}, "the data is the likely cause", "Decode these rows"),
        ({}, "a wrong tokenizer", "Load the tokenizer"),
    ],
)
def test_a_first_loss_at_chance_names_its_cause(causes, said, fix):
    finding = found(CHANCE, FirstLosses((11.2, 10.9), (0, 1), **causes), setup=GPT2)
    assert finding.message.startswith("The pretrained model does no better than random guessing")
    assert (finding.severity, said in finding.message, fix in finding.fix) == ("warning", True, True)


def test_both_first_losses_must_reach_98_percent_of_chance():
    assert found(CHANCE, FirstLosses((11.2, 0.981 * log(50257)), ()), setup=GPT2)
    assert_quiet(CHANCE, FirstLosses((11.2, 0.979 * log(50257)), ()), setup=GPT2)


@pytest.mark.parametrize(("vocabulary", "severity"), [(255, "note"), (256, "warning")])
def test_a_small_vocabulary_without_another_cause_is_a_note(vocabulary, severity):
    first = FirstLosses((5.9, 5.7), (), tokenizer_matches=True)
    assert found(CHANCE, first, setup=job(model=ModelFacts(vocabulary=vocabulary))).severity == severity


SPIKE = "loss-spike"


def spike(low, high, level, count=10):
    return steps([low, high] * 16 + [high] * 5 + [level] * count)


def test_a_spike_names_its_step_its_rows_and_a_high_learning_rate():
    finding = found(SPIKE, spike(1.9, 2.1, 6.5), setup=job())
    assert finding.message.startswith("The loss spiked at step 38 and has not recovered")
    assert (finding.step, finding.rows) == (47, (76, 77, 74, 75))
    assert "learning rate of 0.003 is too high" in found(SPIKE, spike(1.9, 2.1, 6.5), setup=job(rate=3e-3)).message
    assert "too high" not in found(SPIKE, spike(1.9, 2.1, 6.5), setup=job(rate=3e-3, shuffled=False)).message


@pytest.mark.parametrize(("low", "high", "limit"), [(1.9, 2.0, 2.5), (0.4, 2.0, 2.8), (0.01, 0.02, 0.12)])
def test_the_margin_of_a_spike(low, high, limit):
    assert found(SPIKE, spike(low, high, limit + 0.01))
    assert_quiet(SPIKE, spike(low, high, limit - 0.005))


def test_a_spike_must_last_ten_steps():
    assert_quiet(SPIKE, steps([2.0] * 60 + [9.0] * 9 + [2.0] * 20))
    assert found(SPIKE, steps([2.0] * 60 + [9.0] * 10 + [2.0] * 20))


@pytest.mark.parametrize(
    "curve",
    [
        lambda step, rng: rng.lognormvariate(0, 1),
        lambda step, rng: rng.gauss(0, 0.2),
        lambda step, rng: 50 if step % 100 < 5 else 2 + rng.random(),
        lambda step, rng: 1e-6 * 1.1 ** (step % 100),
    ],
    ids=["heavy tails", "around zero", "a few hard batches", "drift near zero"],
)
def test_noise_is_no_spike(curve):
    rng = random.Random(0)
    assert_quiet(SPIKE, steps(curve(step, rng) for step in range(5000)))


DIVERGED = "loss-diverged"
LABELLED = Supervision(Batch({"labels": Column((2, 8), True, "labels")}, {}, number=1), None, None)
RISEN = steps([2.1, 2.0, 2.0] + [7.4] * 16)


@pytest.mark.parametrize(
    ("setup", "severity", "said", "fix"),
    [
        (job(rate=0.2), "warning", "the learning rate of 0.2 is too high", "2e-5"),
        (job(rate=1.0, adam=False), "warning", "the learning rate of 1 is too high", "Lower the learning rate"),
        (job(half=HALF), "warning", "2 trainable weights are float16", "float32"),
        (job(), "warning", "although the data is shuffled", "warm-up"),
        (job(shuffled=False), "note", "not shuffled", "Shuffle"),
        (job(CUSTOM, rate=5e-3), "note", "custom loss", "grows on purpose"),
        (job(CUSTOM, rate=0.011, shuffled=False), "warning", "too high", "Lower"),
    ],
)
def test_a_diverged_loss_names_its_cause(setup, severity, said, fix):
    finding = found(DIVERGED, LABELLED, RISEN, RISEN, setup=setup)
    assert finding.message.startswith("The loss has diverged: it started at 2.1, and has been at least 7.4")
    assert (finding.severity, finding.count, said in finding.message, fix in finding.fix) == (severity, 1, True, True)


@pytest.mark.parametrize(
    ("settings", "limit"), [({}, 1e-3), ({"adapter": True}, 5e-3), ({"adam": False}, 1.0)], ids=["adam", "lora", "sgd"]
)
def test_the_learning_rate_that_counts_as_too_high(settings, limit):
    for rate in (limit, 0.99 * limit):
        message = found(DIVERGED, LABELLED, RISEN, setup=job(rate=rate, **settings)).message
        assert ("too high" in message) == (rate == limit)


@pytest.mark.parametrize(("start", "limit"), [(2.0, 2.5), (0.4, 0.65)])
def test_the_margin_of_a_diverged_loss(start, limit):
    assert found(DIVERGED, LABELLED, steps([start] * 3 + [limit + 0.01] * 16), setup=job())
    assert_quiet(DIVERGED, LABELLED, steps([start] * 3 + [limit - 0.01] * 16), setup=job())


def test_a_diverged_loss_needs_labels_and_sixteen_high_steps():
    assert_quiet(DIVERGED, LABELLED, steps([2.0] * 4 + [7.4] * 15), setup=job())
    assert_not_applicable(DIVERGED, LABELLED, steps([2.0] * 3 + [7.4] * 15), setup=job(), reason="fewer than 19")
    assert_not_applicable(DIVERGED, RISEN, setup=job(), reason="labels")


def test_at_an_extreme_learning_rate_the_best_level_counts():
    def relapse(level):
        return LABELLED, steps([4.0, 3.5, 3.0, 2.0, 2.0, 2.0]), steps([level] * 16)

    assert "it was as low as 2" in found(DIVERGED, *relapse(3.01), setup=job(rate=0.011)).message
    assert_quiet(DIVERGED, *relapse(2.99), setup=job(rate=0.011))
    assert_quiet(DIVERGED, *relapse(3.01), setup=job(rate=0.01))


def test_at_an_extreme_learning_rate_one_explosion_counts():
    def peak(first, highest):
        return steps([first, highest] + [first] * 17)

    assert found(DIVERGED, peak(0.7, 14.1), setup=job(rate=0.2)).message.startswith("The loss has exploded")
    assert_quiet(DIVERGED, peak(0.7, 13.9), setup=job(rate=0.2))
    assert_quiet(DIVERGED, peak(0.25, 14.1), setup=job(rate=0.2))


LEARNED = "nothing-learned"


def history(first, last, count=60):
    return LossHistory(count, (first,) * (count // 2) + (last,) * (count - count // 2))


@pytest.mark.parametrize(("count", "severity"), [(24, "warning"), (23, "note")])
def test_too_little_training_is_a_note_in_a_trial_run(count, severity):
    planned = found(LEARNED, PlannedUpdates(count, 1e-8), setup=job(rate=1e-8))
    assert planned.message.startswith("The model will learn almost nothing")
    ended = found(LEARNED, Displacement(2e-7), history(2.3, 2.3, count), setup=job(rate=1e-8))
    assert (planned.severity, ended.severity) == (severity, severity)


def test_the_planned_distance():
    assert found(LEARNED, PlannedUpdates(100, 1.9e-7))
    assert_quiet(LEARNED, PlannedUpdates(100, 2.1e-7))
    assert_quiet(LEARNED, PlannedUpdates(100, 0.0))


@pytest.mark.parametrize(
    ("settings", "said", "fix"),
    [
        ({"rate": 1e-7}, "the learning rate of 1e-07 is too low for so few steps", "Raise the learning rate to about"),
        ({"rate": 2e-4}, "the run is too short for a learning rate of 0.0002", "Train for more steps"),
        ({"adam": False}, "too low for this optimizer", "AdamW"),
        ({"rate": None}, "steps are too small", "Raise the learning rate"),
        ({"clip": 1e-9}, "clipped to a norm of 1e-09", "max_grad_norm"),
    ],
)
def test_a_run_that_changed_nothing_names_its_cause(settings, said, fix):
    finding = found(LEARNED, Displacement(4e-6), history(2.31, 2.3), setup=job(**settings))
    assert finding.message.startswith("The model learned almost nothing")
    assert (said in finding.message, fix in finding.fix) == (True, True)


@pytest.mark.parametrize(
    ("fault", "healthy"),
    [
        ((1.9e-5, 2.0, 2.0), (2e-5, 2.0, 2.0)),
        ((1e-6, 0.051, 0.051), (1e-6, 0.049, 0.049)),
        ((1e-6, 2.0, 1.97), (1e-6, 2.0, 1.95)),
    ],
    ids=["distance", "first loss", "drop"],
)
def test_the_thresholds_of_an_unchanged_model(fault, healthy):
    assert found(LEARNED, Displacement(fault[0]), history(*fault[1:]), setup=job())
    assert_quiet(LEARNED, Displacement(healthy[0]), history(*healthy[1:]), setup=job())


@pytest.mark.parametrize(
    ("pretrained", "rate", "severity"),
    [
        (True, 1e-3, "warning"),
        (True, 9e-4, None),
        (False, 0.011, "warning"),
        (False, 0.01, None),
        (None, 0.011, "warning"),
        (None, 1e-3, "note"),
    ],
)
def test_a_classifier_at_chance(pretrained, rate, severity):
    facts = Displacement(0.01, 0.693, pretrained), history(0.71, 0.69)
    if severity is None:
        assert_quiet(LEARNED, *facts, setup=job(rate=rate))
    else:
        finding = found(LEARNED, *facts, setup=job(rate=rate))
        assert finding.message.startswith("The classifier does no better than guessing")
        assert (finding.severity, "is too high" in finding.message) == (severity, True)


def test_the_thresholds_of_a_classifier_at_chance():
    moved, setup = Displacement(0.01, 1.0, True), job(rate=1e-3)
    assert found(LEARNED, moved, history(1.1, 0.96, 48), setup=setup)
    assert_quiet(LEARNED, moved, history(1.1, 0.94, 48), setup=setup)
    assert_quiet(LEARNED, moved, history(1.1, 0.96, 47), setup=setup)


@pytest.mark.parametrize("facts", [[Displacement(0.0)], [history(2, 2)], [Displacement(0.0), history(2, 2, 2)]])
def test_nothing_learned_is_checked_only_with_the_weights_and_three_losses(facts):
    assert_not_applicable(LEARNED, *facts, setup=job(), reason="fewer than 3 updates")


NONFINITE = "nonfinite-update"
UP_PROJ = "model.layers.3.mlp.up_proj"


def bad_step(origin=None, loss=nan, **fields):
    return NonfiniteStep(loss, nan, True, (4, 5), origin and NonfiniteOrigin(*origin), **fields)


@pytest.mark.parametrize(
    ("step", "setup", "said", "fix"),
    [
        (bad_step(), job(), "(loss nan, gradient norm nan)", "division by zero"),
        (bad_step(("input", "pixel_values", (5,))), job(half=HALF), "batch's pixel_values already", "Repair"),
        (bad_step(("weight", "lm_head.weight"), first=True), job(half=HALF), "weight lm_head.weight", "checkpoint"),
        (bad_step(("weight", "lm_head.weight")), job(), "weight lm_head.weight", "between steps"),
        (bad_step(("weight", "lm_head.weight")), job(rate=0.5), "learning rate of 0.5 is too high", "Lower"),
        (bad_step(("weight", "lm_head.weight")), job(half=HALF), "2 trainable weights are float16", "float32"),
        (bad_step(("output", UP_PROJ)), job(), f"first module to return a NaN or infinity is {UP_PROJ}", "module"),
        (bad_step(("gradient", f"{UP_PROJ}.weight"), 2.4), job(), "nearest the loss", "between this parameter"),
        (bad_step(("gradient", f"{UP_PROJ}.weight"), 43), job(rate=2e5), "rate of 200000 is too high", "Lower the"),
        (bad_step(("output", UP_PROJ)), job(rate=0.1), "rate of 0.1 is too high", "For a pretrained model"),
        (bad_step(), job(rate=0.1), "rate of 0.1 is too high", "Lower the learning rate"),
        (bad_step(("gradient", UP_PROJ), first=True), job(rate=2e5), "nearest the loss", "division by zero"),
        (bad_step(("gradient", UP_PROJ)), job(rate=0.01), "nearest the loss", "division by zero"),
        (bad_step(("input", "pixel_values", (5,))), job(rate=2e5), "batch's pixel_values already", "Repair"),
        (bad_step(no_targets=True), job(), "all labels of this step are -100", "maximum length"),
        (
            bad_step(("output", UP_PROJ)),
            job(model=ModelFacts(library=True), computes_in_half=True),
            "activations overflow float16",
            "Train in bf16",
        ),
    ],
)
def test_a_nonfinite_gradient_names_its_origin(step, setup, said, fix):
    finding = found(NONFINITE, step, setup=setup)
    assert finding.message.startswith("A NaN or infinite gradient is about to be applied")
    assert (finding.severity, said in finding.message, fix in finding.fix) == ("error", True, True)


@pytest.mark.parametrize(
    ("fact", "severity", "said"),
    [
        (NonfiniteStep(inf, 1.3, False, (4,)), "warning", "The loss is NaN or infinite, although"),
        (NonfiniteStep(2.4, inf, False, (4,)), "warning", "The gradient norm is NaN or infinite, although"),
        (bad_step(custom_optimizer=CUSTOM), "warning", f"The custom optimizer at {CUSTOM} gets a NaN"),
        (bad_step(custom_optimizer=CUSTOM, applied=True), "error", f"The custom optimizer at {CUSTOM} has applied"),
        (DroppedStep(2.4, (4,)), "warning", "DeepSpeed skipped this step"),
        (SkippedSteps(20, (4,)), "warning", "The model is not being trained: 20 steps in a row"),
    ],
)
def test_other_nonfinite_steps(fact, severity, said):
    finding = found(NONFINITE, fact)
    assert (finding.severity, finding.message.startswith(said)) == (severity, True)


def test_a_scaler_may_skip_nineteen_steps():
    assert_quiet(NONFINITE, SkippedSteps(19, (4,)))


@pytest.mark.parametrize("declaration", ["trainer.loss_is_scaled_for_ga = False", None])
def test_a_mean_loss_under_accumulation(declaration):
    rule = "loss-scaled-by-accumulation"
    finding = found(rule, AccumulatedLoss(8, True, False, CUSTOM, declaration))
    assert finding.message.startswith("The loss and its gradients are 8 times too large")
    assert finding.fix.endswith(declaration or "num_items_in_batch")
    assert_quiet(rule, AccumulatedLoss(8, True, True, CUSTOM, declaration))
    assert_quiet(rule, AccumulatedLoss(8, False, False, CUSTOM, declaration))


@pytest.mark.parametrize(
    ("fact", "said"),
    [
        (LossInput("softmax", "cross-entropy"), "cross-entropy expects logits"),
        (LossInput("sigmoid", "binary_cross_entropy_with_logits"), "probabilities from a sigmoid"),
        (LossInput("softmax", "nll_loss"), "nll_loss expects log-probabilities"),
    ],
)
def test_probabilities_in_a_loss(fact, said):
    assert said in found("softmax-twice", fact).message


def test_logits_in_a_loss_and_a_stock_model():
    assert_quiet("softmax-twice", LossInput())
    stock = job(model=ModelFacts(stock=True, library=True))
    assert_not_applicable("softmax-twice", setup=stock, reason="no custom code")


def test_a_high_first_loss_on_short_answers_needs_a_known_cause():
    labels = FirstLosses((14.1, 11.1), (), tokenizer_matches=True, answer_tokens=3)
    assert_quiet(CHANCE, labels, setup=GPT2)
    assert found(CHANCE, FirstLosses((14.1, 11.1), (), tokenizer_matches=True, answer_tokens=9), setup=GPT2)
    assert found(CHANCE, FirstLosses((14.1, 11.1), (), tokenizer_matches=False, answer_tokens=3), setup=GPT2)


@pytest.mark.parametrize("fact", [DroppedStep(2.0, ()), SkippedSteps(20, ())])
@pytest.mark.parametrize("rate", [1e-4, 0.5])
def test_skipped_steps_point_to_an_extreme_learning_rate(fact, rate):
    assert found("nonfinite-update", fact, setup=job(rate=rate)).fix.startswith("Lower the learning") == (rate == 0.5)
