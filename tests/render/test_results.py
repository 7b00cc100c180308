import json

import pytest

from tests.checks.results.simulated import classes, held_out, results_of, tokens, train, values
from trainguard.checks.results.facts.outcome import Examined
from trainguard.checks.results.learned import judged_instead
from trainguard.core.findings import Coverage, Finding, Report, set_ended, skip
from trainguard.core.report_data import Learned
from trainguard.core.results.log import MAX_MEASUREMENTS, Answer
from trainguard.core.results.storage import restored, stored
from trainguard.core.wording import in_round_bytes
from trainguard.engine.parts import Part, joined, parse_part, part_json
from trainguard.render.ci import junit_document, junit_suite
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.render.text import figures_text, finding_text, report_text, summary_line

GOOD, ONE_CLASS = classes([57, 3], [7, 33]), classes([60, 0], [40, 0])
NAN = float("nan")


COPY = "copy the part of the prompt that differs between rows"
TOO_FEW_STEPS = "fewer than 16 steps are too few to call that a failure"


def report_of(*measurements, findings=(), **fields):
    report = Report(list(findings))
    report._data.results = results_of(*measurements, **fields)
    report._accounts.judged.add("no-better-than-baseline")
    set_ended(report)
    return report


@pytest.mark.parametrize(
    ("report", "ending"),
    [
        (report_of(train(9, ONE_CLASS), held_out(9, GOOD)), "eval accuracy 90.0% (baseline 60.0%)"),
        (report_of(held_out(0, ONE_CLASS), train(9, GOOD)), "train accuracy 90.0% (baseline 60.0%)"),
        (report_of(held_out(5, GOOD), held_out(9, ONE_CLASS), kept_step=5), "eval accuracy 90.0% (baseline 60.0%)"),
        (
            report_of(train(9, tokens(1.5)), first_loss=2.5),
            "mean train loss 1.50 in the last steps (2.50 in the first two, baseline 6.00)",
        ),
        (
            report_of(held_out(9, tokens(1.5)), base=held_out(0, tokens(2))),
            "eval loss 1.50 (base model 2.00, baseline 6.00)",
        ),
        (report_of(held_out(5, tokens(2)), held_out(9, tokens(1.5))), "eval loss 1.50 (2.00 at step 5, baseline 6.00)"),
        (report_of(train(9, values(9, lambda y, rng: y))), "train R2 1.00 on only 9 rows (baseline 0.00)"),
        (report_of(held_out(9, None, loss=0.6)), "0 rows"),
    ],
)
def test_the_last_line_gives_the_result_beside_its_baseline(report, ending):
    assert summary_line(report).endswith(ending)
    assert report_html(report)


def test_the_json_and_the_page_have_classes_and_curves():
    first, last = (held_out(5, ONE_CLASS, loss=NAN, metrics={"<b>": NAN}), held_out(9, GOOD, metrics={"<b>": 0.9}))
    report = report_of(first, last, names=("<img>", "yes"))
    results = json.loads(report_json(report))["results"]
    assert (results["trained"], results["baseline"], results["first"], results["rows"]) == (0.9, 0.6, 0.6, 100)
    assert [(each["name"], each["recall"]) for each in results["classes"]] == [("<img>", 0.95), ("yes", 0.825)]
    assert [point["step"] for point in results["curves"]["eval"]] == [5, 9]
    assert (report.results, Report().results) == (results, {})
    page = report_html(report)
    assert page.index("<b>90.0%</b>") < page.index("<h2>Findings") < page.index("<td>&lt;img&gt;</td>")
    assert 'aria-label="Accuracy"' in page


@pytest.mark.parametrize(("last", "is_drawn"), [(0.9, False), (0.5, True)])
def test_a_metric_that_equals_the_counted_one_is_drawn_once(last, is_drawn):
    report = report_of(held_out(5, ONE_CLASS, metrics={"acc": 0.6}), held_out(9, GOOD, metrics={"acc": last}))
    assert ("Metric: acc" in report_html(report)) == is_drawn


def test_the_page_of_a_saved_model_has_sentences_and_no_training_rows():
    figures = {"examined": "8 held-out rows", "generated": 8, "share_stop": 1.0, "share_loop": 0.0}
    report = report_of(held_out(9, tokens(1.5)), figures=figures)
    report._data.examined = "21 tensors"
    page = report_html(report)
    assert ("8 generated; 100% end with" in page, "share loop" in page, "is taught" in page) == (True, False, False)


def test_the_log_is_bounded_and_keeps_the_best():
    results = results_of(*(held_out(step, GOOD if step == 77 else ONE_CLASS) for step in range(300)), best_step=33)
    steps = [each.step for each in results.splits["eval"]]
    assert (len(steps), {0, 33, 77, 299} <= set(steps)) == (MAX_MEASUREMENTS, True)
    assert [each.step for each in results.splits["eval"] if each.counts] == [33, 299]


def test_results_are_stored_as_they_are():
    measured = train(9, tokens(1.0)), held_out(9, GOOD), held_out(9, values(4, lambda y, rng: y), "other")
    results = results_of(*measured, checkpoints={9: "checkpoint-9"}, answers=[Answer("a", "b", "c")])
    assert restored(json.loads(json.dumps(stored(results))) | {"unknown": 1}) == results


@pytest.mark.parametrize("damaged", [[], {"step": "9"}, {"step": 10**30}, {"splits": {"eval": [{"step": 1}]}}])
def test_damaged_results_are_refused(damaged):
    with pytest.raises(ValueError, match="damaged"):
        restored(damaged)


def test_results_survive_a_resume_and_a_later_evaluation():
    collapsed = Finding("no-better-than-baseline", "warning", "One class")
    parts = [
        Part("1", "training", report_of(held_out(5, ONE_CLASS), held_out(8, ONE_CLASS), findings=[collapsed])),
        Part("2", "training", report_of(held_out(10, GOOD)), resumed_at=5),
        Part("3", "evaluation", report_of(held_out(0, ONE_CLASS))),
    ]
    whole = joined([parse_part(part.name, part_json(part).encode()) for part in parts], parts[-1].report)
    steps = {split: [each.step for each in known] for split, known in whole._data.results.splits.items()}
    assert steps == {"eval": [5, 10], "later eval": [0]}
    assert summary_line(whole).endswith("eval accuracy 90.0% (baseline 60.0%)")
    assert [finding.severity for finding in whole.findings] == ["note"]


COLLAPSED = Finding("no-better-than-baseline", "warning", "No better")
NOT_YET = "still worse than the baseline, so it has not learned the task yet: train longer, or tune the learning rate"
TOO_SHORT = "still worse than the baseline, but fewer than {} steps are too few to call that a failure"


@pytest.mark.parametrize(
    ("report", "ending"),
    [
        (report_of(train(9, tokens(7))), TOO_SHORT.format(16)),
        (report_of(train(90, tokens(7)), epochs=0.1), TOO_SHORT.format(100)),
        (report_of(train(90, tokens(7))), NOT_YET),
        (report_of(train(90, tokens(6.01))), "within the baseline's margin of error"),
        (report_of(train(90, tokens(2)), held_out(90, tokens(7))), "worse than the baseline, unlike the training loss"),
        (report_of(train(40, tokens(2)), train(90, tokens(7))), "worse than the baseline"),
        (report_of(train(90, tokens(7)), first_loss=2), "worse than the baseline"),
        (report_of(train(90, tokens(7)), findings=[COLLAPSED]), "worse than the baseline"),
        (report_of(train(2000, tokens(7))), "worse than the baseline"),
    ],
)
def test_a_loss_above_the_baseline_says_why_it_is_no_finding(report, ending):
    assert summary_line(report).endswith(f"baseline 6.00), {ending}")


@pytest.mark.parametrize(
    ("saved", "base", "outcome"),
    [
        (tokens(1.5), tokens(3), "the loss fell from 3.00 for the base model to 1.50"),
        (tokens(3), tokens(1.5), "the loss rose from 1.50 for the base model to 3.00"),
        (tokens(3), tokens(3), "the loss is 3.00, as for the base model"),
        (tokens(3), None, "the loss is 3.00"),
        (GOOD, ONE_CLASS, "the accuracy rose from 60.0% for the base model to 90.0%"),
    ],
)
def test_verify_states_the_outcome_and_what_the_baseline_is(saved, base, outcome):
    text = report_text(report_of(train(9, saved), base=base and train(0, base), figures={"examined": "8 rows"}))
    assert f"results: {outcome}, measured on 8 rows; the baseline, " in text
    assert "last steps" not in text


@pytest.mark.parametrize(
    ("shares", "line"),
    [
        ({}, "3 generated"),
        ({"share_empty": 0}, "2 of 3 match the wanted answer exactly"),
        (
            {"share_empty": 0, "base_share_empty": 0, "share_same": 2 / 3},
            "2 of 3 match the wanted answer exactly (base model 1 of 2, as there was no time for more); "
            "the most common answer, 'b', makes up 67%",
        ),
    ],
)
def test_verify_counts_the_right_answers_unless_they_were_cut(shares, line):
    answers = [Answer("<user>\nA", "a", "a", "a"), Answer("B", "b", "b", "x"), Answer("C", "c", "b")]
    report = report_of(train(9, tokens(1)), answers=answers, figures={"generated": 3} | shares)
    lines = report_text(report).splitlines()
    assert f"answers: {line}" in lines and lines[0] == r"prompt:    <user>\nA"


@pytest.mark.parametrize(
    ("shares", "ending"),
    [
        ({"share_same": 0.375, "base_share_same": 0, "share_copy": 0.5, "base_share_copy": 1}, ""),
        (
            {"share_same": 1},
            f"; the most common answer makes up 100% (the most common wanted one makes up 38%); {TOO_FEW_STEPS}",
        ),
        ({"share_copy": 0.75, "base_share_copy": 0}, f"; 75% {COPY} (base model 0%); {TOO_FEW_STEPS}"),
        ({"share_loop": 0, "base_share_loop": 0.25}, ""),
        ({"share_loop": 0.125, "base_share_loop": 0.25}, "; 12% loop (base model 25%)"),
    ],
)
def test_what_the_wanted_answers_have_as_often_is_no_defect(shares, ending):
    wanted = {"share_same": 0.375, "share_copy": 0.5}
    report = report_of(train(9, tokens(1)), figures={"generated": 16} | shares, wanted_shares=wanted)
    assert f"answers: 16 generated{ending}" in report_text(report).splitlines()


@pytest.mark.parametrize(
    ("step", "share", "rules", "ending"),
    [
        (9, 0, [], TOO_FEW_STEPS),
        (200, 0, [], "these figures do not prove a fault in training, so judge by the sample answers"),
        (9, 0, ["generation-degenerate"], "0% end with a stop token"),
        (9, 1, [], "100% end with a stop token"),
    ],
)
def test_a_common_defect_that_is_no_finding_says_why(step, share, rules, ending):
    findings = [Finding(rule, "warning", "The model's answers never stop", "Add EOS") for rule in rules]
    report = report_of(train(step, tokens(1)), findings=findings, figures={"generated": 16, "share_stop": share})
    assert f"; {ending}\n" in report_text(report) and f"; {ending}<" in report_html(report)


def test_the_sample_answers_have_different_wanted_answers():
    report = report_of(train(9, tokens(1)), answers=[Answer("Q", wanted, "x") for wanted in "aaabbc"])
    assert [line[-1] for line in report_text(report).splitlines() if "wanted:" in line] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("matters", "conclusion"), [(True, "the input matters"), (False, "no clear sign that the model uses its input")]
)
def test_the_line_about_inputs_has_a_conclusion_and_no_second_loss(matters, conclusion):
    figures = {"loss_with_own_input": 4.94, "loss_with_other_input": 5.06}
    report = report_of(train(9, tokens(1)), figures=figures, input_matters=matters)
    text = report_text(report, verbose=True)
    assert f"inputs: {conclusion}: swapping the inputs between rows changes the wanted answers' loss by +0.12" in text
    assert ("+0.12\n" if matters else "+0.12, which is small beside the differences between rows\n") in text
    assert "inputs:" not in report_text(report) and conclusion in report_html(report)


def test_every_format_of_verify_says_whether_the_model_has_learned():
    report = report_of(train(90, tokens(7)), figures={"examined": "8 rows"})
    report._data.learned, report._data.examined = Learned("unclear", "why"), "9 tensors"
    line = "did it learn? Not clear yet: why"
    last = "pass: no findings; checked 9 tensors; train loss 7.00 (baseline 6.00), worse than the baseline"
    assert report_text(report).splitlines()[-2:] == [line, last]
    assert line in junit_document([junit_suite(report, "out", {}, strict=False)])
    assert json.loads(report_json(report))["learned"] == {"answer": "unclear", "reason": "why"}
    assert line[1:] in report_html(report) and "not learned" not in report_html(report)


@pytest.mark.parametrize(("seen", "ending"), [(100, "100 tokens"), (104, "104 tokens including padding")])
def test_the_last_line_says_why_it_has_more_tokens_than_the_split(seen, ending):
    report = Report(coverage=Coverage(2, seen, 8), _unfinished=None)
    report._summary["train"] = {"rows": 8, "tokens": 100, "padding": 0.04}
    assert summary_line(report).endswith(ending)


@pytest.mark.parametrize(
    ("place", "where"),
    [
        ({"rows": (6, 3, 0)}, "train rows 0 3 6"),
        ({"rows": range(22)}, f"train rows such as {' '.join(map(str, range(20)))}"),
        ({"rows": (6, 3), "step": 4}, "step 4, train rows 3 6, found 2 times"),
        ({}, "train split"),
    ],
)
def test_a_cut_list_of_rows_says_so_and_no_count_passes_for_that_of_the_rows(place, where):
    assert finding_text(Finding("team/a", "warning", "Bad", split="train", count=2, **place)).endswith(f": {where}")


def test_an_estimate_is_rounded():
    sizes = 0, 108.6 * 2**10, 1.84 * 2**20, 255.4 * 2**20, 1021.8 * 2**20, 71.26 * 2**30
    assert list(map(in_round_bytes, sizes)) == ["0 KiB", "109 KiB", "1.8 MiB", "255 MiB", "1.0 GiB", "71.3 GiB"]


def test_the_way_to_list_many_rules_works_where_it_is_read():
    report = Report()
    for number in range(13):
        skip(report, f"team/{number}", "why")
    assert "13 rules (`trainguard check --verbose ...` lists them)" in report_text(report)
    assert "13 rules (`report.skipped` lists them)" in repr(report)


def test_a_split_says_which_rows_its_figures_are_of():
    split = {"rows": 72, "dropped_rows": 24, "given_rows": 96, "truncated": 88 / 96, "measured_rows": 96}
    assert figures_text(split) == "72 rows, after the trainer dropped 24 of 96; 92% of 96 rows truncated"


def test_verify_ends_with_the_count_that_was_judged():
    recorded = results_of(held_out(200, GOOD))
    sample = results_of(held_out(200, classes([18, 1], [3, 10])), figures={"examined": "32 held-out rows"})
    sample.whole = judged_instead(Examined(sample, recorded))
    (report := report_of(held_out(200, GOOD)))._data.results = sample
    assert "32 held-out rows" in (text := report_text(report)) and "the run's own count on all 100 eval rows" in text
    assert text.endswith("eval accuracy 90.0% on 100 rows (baseline 60.0%)")
    assert judged_instead(Examined(results_of(held_out(200, classes([2, 17], [11, 2]))), recorded)) is None
