"""The rules about schedules and custom loops, on hand-built facts."""

import pytest

from tests.checks.judging import assert_quiet, found
from trainguard.checks.update.facts.loop import (
    BareBackward,
    DropoutInEvaluation,
    EvaluatedInTrainMode,
    GradientUse,
    NoUpdate,
    TrainedInEvalMode,
)
from trainguard.checks.update.facts.schedule import (
    LoopSchedule,
    PlannedLearningRates,
    Schedule,
    TrainerSchedule,
    ZeroLearningRate,
)
from trainguard.core.facts.setup import Setup


def assert_verdict(rule, fact, severity, said):
    """Judged twice, as a fault lasts. A `severity` of None means that the rule is quiet."""
    if severity is None:
        assert_quiet(rule, fact)
    else:
        finding = found(rule, fact, fact)
        assert (finding.severity, said in finding.message) == (severity, True), finding.message


ZERO = "learning-rate-zero"


def plan(steps, nonzero, base=2e-5):
    return PlannedLearningRates(steps, tuple((step, base * (step <= nonzero)) for step in range(1, steps + 1)), base)


@pytest.mark.parametrize(
    ("fact", "severity", "said"),
    [
        (plan(100, 0, base=0.0), "error", "The learning rate is zero, so"),
        (PlannedLearningRates(100, ((1, 0.0),), 2e-5, True), "error", "belongs to another optimizer"),
        (plan(100, 0), "error", "at zero from step 1 to the last step, 100"),
        (plan(100, 49), "warning", "zero for 51% of the run: it reaches zero by step 50 of 100"),
        (plan(100, 50), None, None),
        (plan(4, 1), "warning", "zero for 75%"),
        (plan(3, 1), None, None),
        (ZeroLearningRate(51, 100), "warning", "zero for 51 of the run's 100 steps"),
        (ZeroLearningRate(50, 100), None, None),
        (ZeroLearningRate(2, 3), None, None),
        (ZeroLearningRate(101, None), "warning", "zero for 101 steps"),
        (ZeroLearningRate(100, None), None, None),
    ],
)
def test_a_learning_rate_of_zero(fact, severity, said):
    assert_verdict(ZERO, fact, severity, said)


def test_custom_code_may_still_set_the_learning_rate():
    assert found(ZERO, plan(100, 0, base=0.0), setup=Setup(custom_update="train.py:41")).severity == "warning"


def test_a_zero_learning_rate_is_reported_once():
    assert found(ZERO, plan(100, 3), ZeroLearningRate(51, 100), ZeroLearningRate(52, 100)).count == 1


MISFITS = "schedule-misfits-run"


@pytest.mark.parametrize(
    ("fact", "severity", "said"),
    [
        (TrainerSchedule(Schedule(100), 123), "warning", "will be stepped past its end"),
        (TrainerSchedule(Schedule(100), 122), None, None),
        (TrainerSchedule(Schedule(100, has_floor=True), 300), None, None),
        (TrainerSchedule(Schedule(3), 8), "warning", "past its end"),
        (TrainerSchedule(Schedule(3), 7), None, None),
        (TrainerSchedule(Schedule(150, 100), 100), "warning", "whole run will be learning rate warm-up"),
        (TrainerSchedule(Schedule(150, 99), 100), None, None),
        (TrainerSchedule(Schedule(436), 100, 4), "warning", "counts batches instead of optimizer steps"),
        (TrainerSchedule(Schedule(444), 100, 4), "note", "will not finish its decay"),
        (TrainerSchedule(Schedule(200), 100), "note", "will not finish its decay"),
        (TrainerSchedule(Schedule(199), 100), None, None),
    ],
)
def test_a_scheduler_that_is_passed_to_a_trainer(fact, severity, said):
    assert_verdict(MISFITS, fact, severity, said)


def loop(schedule, position, updates, epochs=1, rate=2e-5, ended=False):
    return LoopSchedule(schedule, position, position, updates, epochs, rate, ended)


@pytest.mark.parametrize(
    ("fact", "said"),
    [
        (loop(Schedule(100), 123, 123), "is stepped past its end"),
        (loop(Schedule(100), 122, 122), None),
        (loop(Schedule(300), 0, 104, epochs=2), "is never stepped"),
        (loop(Schedule(300), 0, 96), None),
        (loop(Schedule(300, 30), 0, 8, rate=0.0), "learning rate is still 0"),
        (loop(Schedule(300, 30), 0, 7, rate=0.0), None),
        (loop(Schedule(300), 1, 104, epochs=2), "only once an epoch"),
        (loop(Schedule(300, in_updates=False), 1, 104, epochs=2), None),
        (loop(Schedule(12), 3, 12, epochs=3, ended=True), "only once an epoch"),
        (loop(Schedule(11), 3, 12, epochs=3, ended=True), None),
        (loop(Schedule(5000, 300), 300, 300, ended=True), "ended during the learning rate warm-up"),
        (loop(Schedule(5000, 299), 300, 300, ended=True), None),
    ],
)
def test_the_scheduler_of_a_custom_loop(fact, said):
    assert_verdict(MISFITS, fact, said and "warning", said)


@pytest.mark.parametrize(
    ("fact", "severity", "said"),
    [
        (GradientUse(4, 3, 0, 4), "warning", "The gradients are never cleared"),
        (GradientUse(4, 2, 0, 4), None, None),
        (GradientUse(4, 0, 4, 4), "warning", "Gradients are discarded: zero_grad cleared the gradients of 4 of 8"),
        (GradientUse(4, 0, 3, 4), None, None),
        (NoUpdate(8, True, 1), "warning", "trained: optimizer.step() is never called"),
        (NoUpdate(7, True, 1), None, None),
        (NoUpdate(32, False, 16), "warning", "backward() and optimizer.step() are never called"),
        (NoUpdate(31, False, 16), None, None),
        (BareBackward(1, True), "warning", "not scaled for float16"),
        (BareBackward(4, False), "warning", "not divided by the 4 accumulation steps"),
        (BareBackward(1, False), "note", "harmless now"),
    ],
)
def test_the_use_of_gradients(fact, severity, said):
    assert_verdict("gradients-mishandled", fact, severity, said)


def test_a_loop_without_an_accelerator_is_told_to_use_the_loss():
    finding = found("gradients-mishandled", NoUpdate(200, False, 1), setup=Setup(plain_loop=True))
    assert finding.fix.startswith("Call loss.backward()")


@pytest.mark.parametrize(
    ("fact", "severity", "said"),
    [
        (TrainedInEvalMode(8, True, "bert.embeddings.dropout"), "warning", "after earlier ones in train mode"),
        (TrainedInEvalMode(8, False, "bert.embeddings.dropout"), "note", "model.train() was never called"),
        (EvaluatedInTrainMode("bert.embeddings.dropout", "train.py:60"), "warning", "is evaluated in train mode"),
        (DropoutInEvaluation("model.py:23"), "warning", "This dropout stays on after model.eval()"),
        (DropoutInEvaluation(None), None, None),
    ],
)
def test_train_and_eval_mode(fact, severity, said):
    assert_verdict("train-mode-wrong", fact, severity, said)
