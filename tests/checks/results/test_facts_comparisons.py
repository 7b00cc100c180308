import random

import pytest

from tests.checks.judging import assert_quiet, found, judge
from tests.checks.results.simulated import classes, during, ended, held_out, results_of, stock, tokens, train, values
from trainguard.checks.results.facts.outcome import Examined, ResumedLoss
from trainguard.core.facts.setup import Setup

WORSE, METRIC = "worse-than-before", "metric-disagrees"
GOOD, FAIR, POOR = classes([97, 3], [3, 97]), classes([93, 7], [7, 93]), classes([60, 40], [40, 60])
TAGS = classes([700, 5, 5], [5, 250, 5], [5, 5, 200], task="tagging", rows=96)
SWAPPED = classes([1, 38, 1], [39, 0, 1], [0, 1, 39])


def evaluations(*counts, **series):
    """One every 20 steps. `loss` and the metrics have a value for each."""
    losses = series.pop("loss", [None] * len(counts))
    return [
        held_out(20 * (n + 1), each, loss=losses[n], metrics={name: known[n] for name, known in series.items()})
        for n, each in enumerate(counts)
    ]


def test_overfitting_names_the_checkpoint_to_keep():
    fact = ended(*evaluations(tokens(2.0), tokens(1.5), tokens(3.0)), checkpoints={40: "checkpoint-40"})
    finding = found(WORSE, fact)
    assert (finding.severity, finding.message) == (
        "warning",
        "The model that is kept is worse than an earlier one: "
        "loss on 64 eval rows is 3.00 at step 60, and 1.50 at step 40",
    )
    assert finding.fix.startswith("Use checkpoint-40. For the next run, set load_best_model_at_end=True")


@pytest.mark.parametrize("counts", [(POOR, FAIR, GOOD), (tokens(3.0), tokens(2.0), tokens(1.0))])
def test_a_stuck_metric_keeps_the_worst_checkpoint(counts):
    fact = ended(*evaluations(*counts, score=[0, 0, 0]), metric="score", best_step=20, kept_step=20, stopped_early=True)
    message = found(WORSE, fact).message
    assert message.startswith("The model that is kept is worse than a later one")
    assert message.endswith("selected by the metric 'score', which is 0 at both steps, and the run was stopped early")


@pytest.mark.parametrize(
    ("fact", "severity"),
    [
        (ended(*evaluations(GOOD, POOR)), "warning"),
        (ended(*evaluations(classes([80, 20], [20, 80]), classes([68, 32], [32, 68]), loss=[0.5, 1.5])), "warning"),
        (ended(*evaluations(GOOD, POOR), kept_step=None), "note"),
        (ended(*evaluations(tokens(2.0), tokens(2.45))), "note"),
        (ended(held_out(0, tokens(2.0)), held_out(50, tokens(4.0))), "warning"),
        (ended(*evaluations(values(200, lambda y, rng: y), values(200, lambda y, rng: 0.1 * y))), "warning"),
    ],
)
def test_the_severity_follows_the_evidence(fact, severity):
    assert found(WORSE, fact).severity == severity


@pytest.mark.parametrize(
    "fact",
    [
        ended(*evaluations(GOOD, FAIR)),
        ended(*evaluations(classes([80, 20], [20, 80]), classes([68, 32], [32, 68]), loss=[0.5, 0.55])),
        ended(*evaluations(classes([600, 400], [400, 600]), classes([500, 500], [500, 500]), loss=[0.7, 1.5])),
        ended(*evaluations(classes([600, 400], [400, 600]), classes([1000, 0], [1000, 0]), loss=[1.6, 0.7])),
        ended(*evaluations(GOOD, GOOD, loss=[0.1, 0.9])),
        ended(*evaluations(GOOD, POOR), metric="loss", best_step=20, kept_step=20),
        ended(*evaluations(classes([4, 0], [0, 4]), classes([2, 2], [2, 2]))),
        ended(*evaluations(tokens(2.0), tokens(2.1))),
        ended(*evaluations(tokens(2.0, rows=4), tokens(3.0, rows=4))),
        ended(*evaluations(tokens(2.0), tokens(3.0), bleu=[20, 25])),
        ended(*evaluations(tokens(2.0), tokens(3.0), wer=[0.3, 0.2])),
        ended(*evaluations(tokens(2.0), tokens(3.0), own=[1, 2]), metric="own", best_step=40),
        ended(*evaluations(tokens(2.0), tokens(1.0), em=[1, 1]), metric="em", best_step=20, kept_step=20),
        ended(*evaluations(tokens(2.0), tokens(1.0)), *(held_out(n, tokens(n / 10), "eval_old") for n in (20, 40))),
    ],
)
def test_a_kept_model_that_is_good_enough_is_quiet(fact):
    assert_quiet(WORSE, fact)


def test_a_loss_without_labels_is_not_compared():
    report = judge(WORSE, ended(*evaluations(None, None, loss=[0.5, 3.0])))
    assert (report.findings, report.checked) == ([], [])


def test_the_saved_model_is_compared_with_its_base_row_by_row():
    def examined(*losses):
        base = held_out(0, tokens(2.0, 8), losses=(2.0,) * 8)
        return Examined(results_of(held_out(50, tokens(sum(losses) / 8, 8), losses=losses), base=base))

    assert "3.00 for the saved model, and 2.00 for the base" in found(WORSE, examined(*[2.9, 3.1] * 4)).message
    assert_quiet(WORSE, examined(*[2.0] * 7, 10.0))


def test_a_loss_that_jumps_after_a_resume():
    rng = random.Random(0)

    def noisy(level, count):
        return tuple(level * rng.lognormvariate(0, 0.3) for _ in range(count))

    finding = found(WORSE, ResumedLoss(100, noisy(0.5, 32), noisy(3.0, 8), "checkpoint-100", first=3.2))
    assert finding.message.endswith("so most of its training is lost")
    assert_quiet(WORSE, *(ResumedLoss(100, noisy(1.0, 32), noisy(1.0, 8)) for _ in range(200)))


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (evaluations(GOOD, accuracy=[0.0]), "'accuracy' is 0 although the predictions are good: they have accuracy 97"),
        (evaluations(classes([10, 4, 0], [4, 9, 0], [0, 4, 9]), accuracy=[0.0]), "they have accuracy 70.0% on 40"),
        (evaluations(GOOD, accuracy=[50.2]), "'accuracy' is 50.2 although"),
        (evaluations(GOOD, macro_f1=[0.33]), "'macro_f1' is 0.33 although"),
        (evaluations(GOOD, roc_auc=[0.02]), "'roc_auc' is 0.02 although"),
        (evaluations(GOOD, accuracy=[float("nan")]), "'accuracy' is nan although"),
        (evaluations(TAGS, overall_f1=[0.0]), "'overall_f1' is 0 although"),
        (evaluations(values(99, lambda y, rng: y), pearson=[0.01]), "'pearson' is 0.01 although"),
        (evaluations(POOR, FAIR, GOOD, accuracy=[1, 1, 1]), "stuck at 1 while the predictions change"),
        (evaluations(POOR, FAIR, GOOD, own=[0.3] * 3), "This metric selects the best checkpoint"),
        (evaluations(POOR, FAIR, GOOD, own=[0.0] * 3), "'own' is stuck at 0"),
        (evaluations(POOR, FAIR, GOOD, recall=[0.0] * 3), "'recall' is stuck at 0"),
        (evaluations(GOOD, top1_accuracy=[0.5]), "'top1_accuracy' is 0.5 although"),
        (evaluations(GOOD, GOOD, GOOD, own=[0.0] * 3), "'own' is 0 although"),
        (evaluations(tokens(2.0), tokens(1.0), tokens(0.2), wer=[1.0] * 3), "their loss went from 2.00 to 0.200"),
        (evaluations(SWAPPED), "the model predicts '0' as '1', '1' as '0'"),
    ],
)
def test_a_wrong_metric_is_named(measured, expected):
    assert expected in found(METRIC, *during(*measured, metric="eval_own"), setup=stock()).message


@pytest.mark.parametrize(
    "measured",
    [
        evaluations(GOOD, accuracy=[97.0], f1=[0.97], f1_rare=[0.0], top5_accuracy=[1.0]),
        evaluations(POOR, accuracy=[0.0]),
        evaluations(classes([4, 0], [0, 4]), accuracy=[0.0]),
        evaluations(classes([1900, 0], [30, 70]), balanced_accuracy=[0.85], f1=[0.82]),
        evaluations(classes([1700, 200], [2, 98]), f1=[0.49]),
        evaluations(TAGS, f1=[0.4], accuracy=[0.2]),
        evaluations(GOOD, GOOD, GOOD, accuracy=[0.97] * 3),
        evaluations(POOR, FAIR, GOOD, auc=[1.0] * 3),
        evaluations(POOR, FAIR, GOOD, recall=[0.9] * 3, invalid_rate=[0.0] * 3),
        evaluations(tokens(2.0), tokens(1.0), tokens(0.2), exact_match=[0.0] * 3),
        evaluations(classes([10, 14, 16], [15, 11, 14], [14, 16, 10])),
    ],
)
def test_a_metric_that_may_be_right_is_quiet(measured):
    assert_quiet(METRIC, *during(*measured), setup=stock())


def test_a_custom_loss_may_renumber_the_labels():
    facts, custom = during(train(20, SWAPPED), held_out(20, SWAPPED)), Setup(custom_loss="train.py:9")
    assert_quiet(METRIC, *facts, setup=custom)
    assert_quiet("no-better-than-baseline", ended(train(20, SWAPPED), held_out(20, SWAPPED)), setup=custom)
    assert found(METRIC, *during(train(20, GOOD), held_out(20, SWAPPED)), setup=custom)
