import random
from dataclasses import replace

import pytest

from tests.checks.judging import assert_quiet, found, judge
from tests.checks.results.simulated import (
    binary,
    classes,
    during,
    ended,
    held_out,
    results_of,
    stock,
    tokens,
    train,
    values,
)
from trainguard.checks.results.facts.outcome import Examined
from trainguard.checks.results.rules.no_better_than_baseline import judge_end
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Finding
from trainguard.core.results.counts import ClassCounts

RULE = "no-better-than-baseline"
ONE_CLASS = classes([14, 0, 0], [13, 0, 0], [13, 0, 0])
MANY_OF_ONE_CLASS = ONE_CLASS + ONE_CLASS + ONE_CLASS
GOOD = classes([13, 1, 0], [0, 13, 0], [1, 0, 12])
CHANCE, MEMORISED = classes([76, 74], [75, 75]), classes([250, 6], [6, 250])
NO_TAGS = classes([700, 0, 0], [250, 0, 0], [200, 0, 0], task="tagging", rows=96)


def warning(*facts, setup=None):
    finding = found(RULE, *facts, setup=setup or stock())
    assert finding.severity == "warning"
    return finding.message


def test_one_class_is_named_with_its_baseline_and_cause():
    fact = ended(held_out(30, ONE_CLASS), names=("food", "music", "sport"))
    assert warning(fact, setup=stock(rate=0.05, adam=True)) == (
        "The model predicts one class, 'food', for every row: accuracy 35.0% on 40 eval rows after 30 updates, and "
        "always predicting the most common class scores 35.0%. Likely cause: the learning rate of 0.05 is too high"
    )


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (ended(held_out(20, NO_TAGS), losses=[2 - n / 20 for n in range(20)]), "still falling when the run ended"),
        (ended(train(90, ONE_CLASS, inputs="masked")), "attention_mask hides the inputs"),
        (ended(train(90, ONE_CLASS, inputs="constant")), "all rows have the same input"),
        (ended(train(90, classes([285, 227], [227, 285])), held_out(90, classes(*[[200] * 2] * 2))), "800 eval rows"),
        (ended(train(90, MEMORISED), held_out(90, CHANCE)), "holds only for the training rows"),
        (ended(train(90, classes([200, 0], [0, 0])), held_out(90, classes([20, 0], [20, 0]))), "the same target"),
        (ended(train(90, ClassCounts("multi-label", 64, 64, *[(64, 64)] * 3))), "can only learn a constant"),
        (ended(train(90, ClassCounts("multi-label", 64, 64, (30, 40), (0, 64), (0, 40)))), "labels for every row"),
        (ended(train(90, ClassCounts("spans", 50, 100, (25,) * 4, (100, 0, 0, 0), (25, 0, 0, 0)))), "at token 0"),
        (ended(held_out(90, values(60, lambda y, rng: 0.01))), "nearly the same value for every row: R2"),
        (ended(held_out(90, values(200, lambda y, rng: rng.gauss(0, 0.5)))), "no better than predicting the mean"),
        (ended(held_out(90, values(60, lambda y, rng: 9, lambda rng: rng.gauss(900, 50)))), "scale of the targets"),
        (ended(train(90, values(60, lambda y, rng: 2.0, lambda rng: 2.0))), "can only learn a constant"),
        (ended(train(900, tokens(6.1)), train(1000, tokens(6.1))), "by their frequency scores 6"),
        (
            ended(train(30, tokens(6.1)), train(40, tokens(6.1)), first_loss=2.0),
            "loss 6.10 on 64 rows of recent training batches",
        ),
        (ended(held_out(20, ONE_CLASS), held_out(40, GOOD), kept_step=20), "an early checkpoint was kept"),
        (
            ended(train(90, ONE_CLASS), held_out(90, classes([4, 0, 0], [2, 0, 0], [2, 0, 0]))),
            "40 rows of recent training batches",
        ),
    ],
)
def test_a_useless_model_is_named(fact, expected):
    assert expected in warning(fact)


def test_the_learning_rate_is_named_only_where_it_is_unusual():
    fact = ended(held_out(90, ONE_CLASS))
    assert "1e-07 is too low" in warning(fact, setup=stock(rate=1e-7, adam=True))
    assert "Likely cause" not in warning(fact, setup=stock(rate=1e-3, adam=True))
    assert "too high" in warning(ended(held_out(90, ONE_CLASS), pretrained=True), setup=stock(rate=1e-3, adam=True))


@pytest.mark.parametrize(
    "fact",
    [
        ended(held_out(90, GOOD)),
        ended(train(90, GOOD), held_out(90, classes([4, 0, 0], [2, 0, 0], [2, 0, 0]))),
        ended(train(90, GOOD), held_out(90, classes([200, 0, 0], [0, 0, 0], [0, 0, 0]))),
        ended(train(90, classes([285, 227], [227, 285])), held_out(90, CHANCE)),
        ended(held_out(10, ONE_CLASS), train(90, GOOD)),
        ended(held_out(90, GOOD), held_out(90, ONE_CLASS, "eval_other")),
        ended(train(90, classes([60, 0], [0, 0])), epochs=0.5),
        ended(held_out(90, values(200, lambda y, rng: 0.2 * y + rng.gauss(0, 0.4)))),
        ended(train(150, tokens(3.0)), train(200, tokens(2.9)), held_out(200, tokens(6.5))),
    ],
)
def test_look_alikes_are_quiet(fact):
    assert_quiet(RULE, fact, setup=stock())


def test_extreme_targets_do_not_hide_that_the_others_are_in_order():
    counts, setup = values(200, lambda y, rng: rng.gauss(0, 0.2)), Setup(custom_loss="train.py:9")
    assert_quiet(RULE, ended(held_out(90, replace(counts, orderings=(50.0,)))), setup=setup)
    assert found(RULE, ended(held_out(90, replace(counts, orderings=(40.0,)))), setup=setup).severity == "warning"


def test_a_custom_loss_may_rescale_its_targets():
    fact = ended(held_out(90, values(200, lambda y, rng: (y - 900) / 50, lambda rng: rng.gauss(900, 50))))
    assert_quiet(RULE, fact, setup=Setup(custom_loss="train.py:9"))


@pytest.mark.parametrize(
    "fact",
    [
        ended(held_out(4, MANY_OF_ONE_CLASS)),
        ended(held_out(10, ONE_CLASS)),
        ended(held_out(90, classes([4, 0], [4, 0]))),
        ended(held_out(90, None)),
        ended(train(30, tokens(6.1)), train(40, tokens(6.1))),
        ended(train(900, tokens(7.0)), train(1000, tokens(6.5))),
    ],
)
def test_too_little_evidence_is_not_a_pass(fact):
    report = judge(RULE, fact, setup=stock())
    assert (report.findings, [entry.rule for entry in report.not_applicable]) == ([], [RULE])


@pytest.mark.parametrize(("step", "epochs"), [(10, 3.0), (60, 0.1)])
def test_a_trial_gets_a_note(step, epochs):
    assert found(RULE, ended(held_out(step, MANY_OF_ONE_CLASS), epochs=epochs)).severity == "note"


def test_a_rare_class_that_is_ranked_but_never_predicted_is_a_note():
    finding = found(RULE, ended(held_out(90, binary(random.Random(0), 2000, 0.8, share=0.05))), setup=stock())
    assert (finding.severity, "decision threshold" in finding.fix) == ("note", True)


def test_a_collapse_is_told_at_once_and_withdrawn_after_a_recovery():
    steps = train(50, GOOD), train(100, ONE_CLASS), train(150, GOOD)
    assert "after 100 updates" in warning(*during(*steps[:2], planned=5000))
    finding = found(RULE, *during(*steps, planned=5000), setup=stock())
    assert (finding.severity, "has recovered" in finding.message) == ("note", True)


def test_a_lost_gain_takes_few_rows_and_names_the_step_to_go_back_to():
    guesses = train(100, classes([7, 7, 7], [7, 7, 7], [7, 7, 7]))
    assert "collapsed since step 50, when it had accuracy 95.0%" in warning(
        *during(train(50, GOOD), guesses, planned=5000)
    )
    assert judge(RULE, *during(guesses, planned=5000), setup=stock()).findings == []


def test_a_faint_gain_does_not_withdraw_the_warning_before_the_end():
    facts = during(train(50, GOOD), train(100, ONE_CLASS), train(150, classes([275, 237], [237, 275])), planned=5000)
    assert "after 100 updates" in warning(*facts)


def test_the_first_epoch_adds_to_a_small_evaluation_set():
    def run(first, half):
        return ended(train(40, first), train(90, MEMORISED), held_out(90, classes(*[[half] * 2] * 2)), epochs=2.0)

    assert "holds only for the training rows" in warning(run(CHANCE, 25))
    finding = found(RULE, run(CHANCE, 15), setup=stock())
    assert (finding.severity, "may only have memorized" in finding.message) == ("note", True)
    assert_quiet(RULE, run(classes([95, 55], [55, 95]), 15), run(CHANCE, 4), setup=stock())


@pytest.mark.parametrize(
    ("planned", "rate", "told"), [(300, 1e-4, 200), (100, 5e-3, 60), (100, 0.1, 40), (2000, 1e-4, 500)]
)
def test_a_slow_start_is_given_time(planned, rate, told):
    facts = during(
        *(train(step, ONE_CLASS) for step in range(20, min(planned, 600), 20)), planned=planned, pretrained=True
    )
    assert f"after {told} updates" in warning(*facts, setup=stock(rate=rate, adam=True))


def test_verify_uses_the_larger_counts_of_the_run_if_they_fit_the_saved_model():
    few = results_of(held_out(90, classes([8, 8], [7, 9])))
    assert_quiet(RULE, Examined(few), setup=stock())
    recorded = results_of(train(90, MEMORISED), held_out(90, CHANCE))
    assert "300 eval rows" in warning(Examined(few, recorded))
    assert_quiet(RULE, Examined(results_of(held_out(90, classes([16, 0], [0, 16]))), recorded), setup=stock())
    assert_quiet(RULE, Examined(few, replace(recorded, step=200, kept_step=200)), setup=stock())
    assert "40 eval rows" in warning(Examined(results_of(held_out(90, ONE_CLASS)), results_of(held_out(90, GOOD))))


def share_warned(training, evaluation, runs=40):
    rng, count = random.Random(0), 0
    for _ in range(runs):
        measured = [train(90, binary(rng, 512, **training))]
        measured += [held_out(90, binary(rng, **evaluation))] if evaluation else []
        said = judge_end(ended(*measured), stock())
        count += any(isinstance(each, Finding) and each.severity == "warning" for each in said)
    return count / runs


HARD_TO_JUDGE = {
    "95% imbalance": {"separation": 1.5, "share": 0.05},
    "95% imbalance and a weak signal": {"separation": 1.0, "share": 0.05},
    "40% label noise": {"separation": 5.0, "noise": 0.4},
    "58% accuracy": {"separation": 0.4},
}


@pytest.mark.parametrize("rows", [0, 8, 300])
@pytest.mark.parametrize("model", HARD_TO_JUDGE.values(), ids=HARD_TO_JUDGE)
def test_chance_rarely_condemns_a_model_that_has_learned(model, rows):
    assert share_warned(model, rows and model | {"rows": rows}) <= 0.025


@pytest.mark.parametrize("training", [{"separation": 4.0}, {"separation": 0.0, "slope": 0.3}])
def test_shuffled_targets_are_nearly_always_named(training):
    assert share_warned(training, {"rows": 400, "separation": 0.0, "slope": 2.0}) >= 0.9


def test_repeated_looks_do_not_condemn_a_small_gain():
    rng = random.Random(0)
    for _ in range(5):
        looks = [train(step, binary(rng, 400, 0.35)) for step in range(50, 2000, 50)]
        assert_quiet(RULE, *during(*looks, planned=2000), setup=stock())


@pytest.mark.parametrize(("right", "leads"), [(104, True), (96, False)])
def test_a_figure_above_the_baseline_is_said_not_to_count(right, leads):
    counts = classes([right, 200 - right], [100, 100])
    message = warning(ended(held_out(200, counts)))
    assert ("That lead is too small to count" in message) == leads


@pytest.mark.parametrize("rows", [16, 24, 4096])
def test_a_loss_that_may_still_fall_below_the_baseline_does_not_count_as_checked(rows):
    (status,) = judge_end(ended(held_out(24, tokens(7.6, rows=rows))), stock())
    assert "the loss is not yet below the baseline" in status.reason
