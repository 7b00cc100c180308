"""`inputs-ignored` and `generation-degenerate` on hand-built facts."""

import random

import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.results.facts.examination import Answers, Generated, InputUse, Swaps, Written
from trainguard.checks.results.facts.outcome import Examined
from trainguard.core.facts.setup import Hyperparameters, Setup
from trainguard.core.findings import Report
from trainguard.core.results.counts import ClassCounts, TokenCounts
from trainguard.core.results.log import Answer, Measurement, Results
from trainguard.render.html_report import report_html

IGNORED, DEGENERATE = "inputs-ignored", "generation-degenerate"
LONG, TRIAL = Results(step=200, pretrained=True), Results(step=10, pretrained=True)


def swaps(gain, rows=32, alike=0.0, noise=0.2, seed=0):
    rng = random.Random(seed)
    own = tuple(rng.gauss(2, noise) for _ in range(rows))
    return Swaps(own, tuple(tuple(rng.gauss(2 + gain, noise) for _ in range(4)) for _ in own), alike)


def use(trained, results=LONG, **more):
    return InputUse(results, "prompt", trained, **more)


def warnings(rule, facts):
    return sum(finding.severity == "warning" for fact in facts for finding in judge(rule, fact).findings)


@pytest.mark.parametrize("rows", [16, 32])
def test_chance_is_named_and_a_small_gain_is_not(rows):
    assert warnings(IGNORED, (use(swaps(0, rows, seed=seed)) for seed in range(30))) >= 27
    assert warnings(IGNORED, (use(swaps(0.35, rows, seed=seed)) for seed in range(30))) == 0


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"results": Results(step=200)}, "or the model has not learned to use them"),
        ({}, "the targets do not belong to their prompts"),
        ({"trained_on_training": swaps(2, 16)}, "it has memorized those"),
        ({"base": swaps(0), "base_on_training": swaps(2, 16)}, "the held-out targets do not belong"),
        ({"base": swaps(2), "base_on_training": swaps(2, 16)}, "training has damaged the model"),
    ],
)
def test_the_cause(more, words):
    assert words in found(IGNORED, use(swaps(0), **more)).message


def test_a_low_learning_rate_is_blamed_before_the_data():
    finding = found(IGNORED, use(swaps(0)), setup=Setup(hyperparameters=Hyperparameters(1e-6, adam=True)))
    assert "the learning rate of 1e-06 is too low" in finding.message and "belong" not in finding.message


def test_what_the_base_could_do_is_lost():
    mismatched = use(swaps(1), base=swaps(2), base_on_training=swaps(0, 16))
    assert "the training targets do not belong" in found(IGNORED, mismatched).message
    assert found(IGNORED, use(swaps(0.4), base=swaps(3))).message.startswith("Training has taught")
    assert_quiet(IGNORED, use(swaps(1), base=swaps(2)))
    assert_quiet(IGNORED, use(swaps(0.4), base=swaps(3), base_on_training=swaps(3, 16)))


@pytest.mark.parametrize(
    "fact", [use(swaps(0), TRIAL), use(swaps(0, 7)), use(swaps(0, alike=0.9)), use(swaps(0, alike=0.5), has_head=True)]
)
def test_too_little_to_tell(fact):
    report = judge(IGNORED, fact)
    assert (report.findings, report.checked) == ([], [])


def test_notes():
    assert found(IGNORED, use(swaps(0, alike=0.25), target_tokens=12)).severity == "note"
    assert found(IGNORED, use(swaps(0, alike=0.25), target_tokens=2)).severity == "warning"
    assert found(IGNORED, use(swaps(2, 16), held_out=False, base=swaps(0, 16))).severity == "note"


def test_the_runs_counts_decide_for_a_head():
    def head(confusion, noise):
        recorded = Results(step=200)
        recorded.add(Measurement("eval", 200, ClassCounts.of("classification", 1000, confusion)))
        return use(swaps(0, alike=0.5, noise=noise), has_head=True, recorded=recorded)

    assert_quiet(IGNORED, head([[300, 200], [200, 300]], 0.01))
    assert found(IGNORED, head([[250, 250], [250, 250]], 1)).severity == "warning"
    assert found(IGNORED, use(swaps(0, alike=0.5, noise=0.01), has_head=True)).severity == "warning"


PROMPTS = tuple((1, 2, *range(100 * row, 100 * row + 10), 3) for row in range(1, 17))


def answers(write, stopped=True):
    written = (tuple(write(prompt)) for prompt in PROMPTS)
    return Answers(tuple(Written(ids, " ".join(map(str, ids)), stopped) for ids in written), PROMPTS)


SOUND = answers(lambda prompt: [prompt[2] + 50, 7, 8, 9])
FAULTS = {
    "are empty": answers(lambda prompt: []),
    "copy the prompt": answers(lambda prompt: prompt[2:-1]),
    "end in a loop": answers(lambda prompt: [prompt[2], 5] * 9, False),
    "never stop": answers(lambda prompt: range(prompt[2] + 20, prompt[2] + 60), False),
    "are the same": answers(lambda prompt: [7, 8]),
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_defect(words):
    bad = FAULTS[words]
    assert words in found(DEGENERATE, Generated(TRIAL, bad, SOUND, SOUND, base_is_pretrained=True)).message
    assert words in found(DEGENERATE, Generated(LONG, bad, SOUND, loss=0.5)).message
    assert_quiet(DEGENERATE, Generated(TRIAL, bad, SOUND, FAULTS["never stop"], loss=2, base_is_pretrained=True))
    assert judge(DEGENERATE, Generated(Results(step=200), bad, SOUND, loss=3)).findings == []


def test_answers_that_are_like_the_wanted_ones():
    for wanted in (SOUND, FAULTS["copy the prompt"]):
        assert_quiet(DEGENERATE, Generated(LONG, wanted, wanted, SOUND, loss=0.1, base_is_pretrained=True))
    yes_or_no = answers(lambda prompt: [prompt[2] // 100 % 2])
    assert_quiet(DEGENERATE, Generated(LONG, FAULTS["are the same"], yes_or_no, loss=0.3))
    unknown = answers(lambda prompt: range(prompt[2] + 20, prompt[2] + 60), None)
    assert_quiet(DEGENERATE, Generated(LONG, unknown, SOUND, loss=0.3))


@pytest.mark.parametrize(("words", "severity"), [("are empty", "warning"), ("are the same", "note")])
def test_one_wanted_answer_for_all_prompts(words, severity):
    same = FAULTS[words]
    finding = found(DEGENERATE, Generated(LONG, same, same, SOUND, loss=0.1, base_is_pretrained=True))
    assert (finding.severity, "all 16 wanted answers are" in finding.message) == (severity, True)
    assert_quiet(DEGENERATE, Generated(TRIAL, same, same, SOUND, loss=0.1, base_is_pretrained=True))


def test_why_answers_never_stop():
    endless = FAULTS["end in a loop"]
    assert "no EOS token" in found(DEGENERATE, Generated(LONG, endless, SOUND, loss=2, wanted_ends=False)).message
    assert "<|end|>" in found(DEGENERATE, Generated(LONG, endless, SOUND, loss=2, unheeded_end="<|end|>")).fix


def test_a_new_style_may_raise_the_loss_on_other_text():
    def examined(first_loss):
        trained, base = (Measurement("eval", 200, TokenCounts(32, 640, 640 * loss)) for loss in (3, 2))
        return Examined(Results(200, splits={"eval": [trained]}, base=base), Results(200, first_loss=first_loss))

    assert [found("worse-than-before", examined(loss)).severity for loss in (4, 2.2)] == ["note", "warning"]


def test_generated_text_stays_text():
    report, text = Report(), "<script>\x1b[2J\npass: no findings\u202e"
    report._data.results = Results(answers=[Answer(text, text, text, text)])
    shown, page = repr(report), report_html(report)
    assert not {"\x1b", "\u202e"} & set(shown + page)
    assert "\npass" not in shown
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize("words", ["are empty", "are the same"])
def test_a_defect_is_not_blamed_on_training_if_the_base_is_no_better(words):
    bad = FAULTS[words]
    assert words in found(DEGENERATE, Generated(LONG, bad, SOUND, loss=3)).message
    assert_quiet(DEGENERATE, Generated(LONG, bad, SOUND, bad, loss=3, base_is_pretrained=True))
    for base in (bad, FAULTS["end in a loop"]):
        report = judge(DEGENERATE, Generated(LONG, bad, SOUND, base, loss=3))
        assert (report.findings, report.checked) == ([], [])


def test_a_run_that_never_evaluated_is_told_to_set_eval_strategy():
    note = found(IGNORED, use(swaps(2, 16), held_out=False, base=swaps(0, 16)))
    assert "the run did not evaluate" in note.message and "set eval_strategy" in note.fix


def test_the_loss_with_other_prompts_is_not_called_the_loss():
    results = Results(200, splits={"eval": [Measurement("eval", 200, TokenCounts(32, 640, 640))]})
    assert "held-out rows, the wanted answers' loss is " in found(IGNORED, use(swaps(0), results)).message


def test_a_model_that_hardly_changed_is_told_to_train_more_before_its_data_is_blamed():
    counts = TokenCounts(32, 640, 640 * 9, entropy=2.0)
    results = Results(200, pretrained=True, splits={"eval": [Measurement("eval", 200, counts)]})
    assert results.main.score.is_loss_above_baseline
    finding = found(IGNORED, use(swaps(0), results, base=swaps(0)))
    assert "hardly changed" in finding.message and finding.fix.startswith("Raise the learning rate")
    base = swaps(0)
    far = Swaps(tuple(own + 5 for own in base.own), tuple(tuple(x + 5 for x in row) for row in base.others))
    assert "do not belong" in found(IGNORED, use(swaps(0), results, base=far)).message


def test_a_defect_of_half_the_answers_is_a_note():
    def with_empty(count):
        some = answers(lambda prompt: [] if prompt[2] <= 100 * count else [prompt[2] + 50, 7, 8, 9])
        return Generated(LONG, some, SOUND, SOUND, loss=2, base_is_pretrained=True)

    note = found(DEGENERATE, with_empty(11))
    assert note.severity == "note" and "are empty: 11 of 16" in note.message
    assert_quiet(DEGENERATE, with_empty(7))
