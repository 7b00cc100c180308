"""`verify`'s answer to "did it learn?" on hand-built facts."""

import random

import pytest

from tests.checks.judging import judge
from tests.checks.results.simulated import binary, classes, held_out, results_of, stock, tokens, train
from tests.checks.results.test_facts_examination import swaps
from trainguard.checks.results.facts.examination import Answers, Generated, InputUse, Written
from trainguard.checks.results.facts.outcome import Examined
from trainguard.checks.results.learned import did_it_learn

GOOD, ONE_CLASS = classes([57, 3], [7, 33]), classes([60, 0], [40, 0])


def language(loss, base=None, step=200, spread=0.02, on=held_out, **fields):
    """The baseline's loss is 6."""
    losses = tuple(loss + spread * (-1) ** row for row in range(16))
    before = base and on(0, tokens(base, 16), losses=(base,) * 16)
    return Examined(results_of(on(step, tokens(loss, 16), losses=losses), base=before, **{"pretrained": True} | fields))


def head(counts, step=200):
    return Examined(results_of(held_out(step, counts)))


@pytest.mark.parametrize(
    ("examined", "answer", "words"),
    [
        (language(1, 2), "yes", "better than the base model and the baseline on 16 held-out rows"),
        (language(1, 2, step=12), "yes", "better than the base model"),
        (language(1, 2, on=train), "yes", "on 16 training rows (it may have memorized those rows)"),
        (language(1, pretrained=False), "yes", "better than the baseline"),
        (language(1, on=train, first_loss=2), "yes", "better than the baseline"),
        (language(1, on=train, first_loss=1), "unknown", "no base model"),
        (language(2, 2), "no", "no better than the base model"),
        (language(2, 2, step=12), "too early", "fewer than 16 steps are too few to call that a failure"),
        (language(1.9, 2, spread=0.5), "unclear", "not clearly better than the base model"),
        (language(3, 2), "no", "see worse-than-before"),
        (language(3, 2, step=12), "no", "see worse-than-before"),
        (language(7, 9), "no", "still worse than the baseline's on 16 held-out rows; train longer"),
        (language(7, 9, step=12), "too early", "still worse than the baseline's"),
        (language(6.01, 9), "unclear", "close to the baseline's"),
        (head(GOOD), "yes", "better than chance on 100 held-out rows"),
        (head(ONE_CLASS), "no", "see no-better-than-baseline"),
        (head(ONE_CLASS, step=12), "too early", "not clearly better than chance"),
        (head(classes([3, 2], [2, 3])), "unclear", "on 10 held-out rows"),
        (head(None), "unknown", "not computed from labels"),
    ],
)
def test_the_answer_and_its_reason(examined, answer, words):
    learned = did_it_learn(examined, stock())
    assert learned.answer == answer and words in learned.reason


@pytest.mark.parametrize(
    ("tried", "step", "answer"),
    [(swaps(1), 200, "yes"), (swaps(0), 200, "no"), (swaps(0), 12, "too early"), (swaps(0, 4), 200, "unclear")],
)
def test_a_lower_loss_is_not_enough_if_the_prompt_is_not_used(tried, step, answer):
    examined = language(1, 2, step)
    assert did_it_learn(examined, stock(), InputUse(examined.results, "prompt", tried)).answer == answer


def test_a_classifier_gets_a_no_exactly_if_the_rule_warns():
    rng, answers = random.Random(0), set()
    for rows in (10, 30, 100, 400) * 10:
        for separation in (0.0, 0.3, 2.0):
            examined = head(binary(rng, rows, separation, slope=1), rng.choice([12, 200]))
            findings = judge("no-better-than-baseline", examined, setup=stock()).findings
            answers.add(answer := did_it_learn(examined, stock()).answer)
            assert (answer == "no") == any(each.severity == "warning" for each in findings)
            assert answer != "yes" or not findings
    assert answers >= {"yes", "no", "too early", "unclear"}


@pytest.mark.parametrize(
    ("wanted", "trained", "step", "answer"),
    [
        ("abababab", "abababab", 12, "yes"),
        ("abababab", "abxbxxxx", 12, "too early"),
        ("abababab", "abxbxxxb", 200, "unclear"),
        ("abababab", "abxbxxxx", 200, "no"),
        ("abcdefgh", "stuvwxyz", 200, "yes"),
    ],
)
def test_answers_that_are_labels_must_also_be_right(wanted, trained, step, answer):
    def answers(texts):
        return Answers(tuple(Written((ord(text),), text) for text in texts), tuple((row,) for row in range(8)))

    examined = language(1, 2, step)
    generated = Generated(examined.results, answers(trained), answers(wanted))
    assert did_it_learn(examined, stock(), generated=generated).answer == answer


def test_a_warning_of_the_run_comes_before_training_longer():
    examined = language(1.9, 2, spread=0.5)
    assert "; for a clear result, train longer" in did_it_learn(examined, stock()).reason
    examined.results.run_warned = True
    assert did_it_learn(examined, stock()).reason.endswith("; fix what the run warned about, and train again")
