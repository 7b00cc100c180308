"""Datasets too large to collate whole."""

import datasets
import numpy as np
import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import trainguard
from tests import kit
from trainguard.inspection.arrow import scan_arrow
from trainguard.preflight.scan import reader as scan
from trainguard.render.text import report_text

ROWS = 3000


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(scan, "SAMPLE_ROWS", 64)


def check(folder, rows, change=lambda data: data, net=None, **kwargs):
    data = change(datasets.Dataset.from_list(rows))
    collator = hf.DataCollatorForSeq2Seq(kit.tokenizer())
    return trainguard.check(kit.trainer(folder, net, data, collator, **kwargs)), data


def labelled(count=ROWS, **kwargs):
    return [{**row, "labels": list(row["input_ids"])} for row in kit.rows(count, **kwargs)]


def test_the_summary_counts_every_row(tmp_path):
    rows = labelled()
    report, _ = check(tmp_path, rows)
    lengths = [len(row["input_ids"]) for row in rows]
    assert (kit.loud(report), report.coverage.rows, report.coverage.tokens) == ([], ROWS, sum(lengths))
    assert report.coverage.batches < 30
    assert f"min 5, p50 {np.percentile(lengths, 50, method='inverted_cdf')}, p90 12, p99 12, max 12" in report_text(
        report
    )
    assert "100% of tokens in the loss" in report_text(report)


@pytest.mark.parametrize(
    "change",
    [lambda data: data, lambda data: data.shuffle(seed=1), lambda data: data.select(range(ROWS - 1, 900, -2))],
)
@pytest.mark.parametrize(
    ("column", "value", "rule"),
    [
        ("input_ids", [5, 64, 7, 8, 9, 2], "token-id-out-of-range"),
        ("input_ids", [5, -3, 7, 8, 9, 2], "token-id-out-of-range"),
        ("labels", [-100, -1, 7, 8, 9, 2], "label-out-of-range"),
        ("input_ids", None, "batch-build-failed"),
        ("labels", [5, None, 7, 8, 9, 2], "batch-build-failed"),
    ],
)
def test_one_bad_row_is_named_by_its_place_in_the_data_set(tmp_path, change, column, value, rule):
    rows = labelled(shortest=6, longest=6)
    rows[2501][column] = value
    report, data = check(tmp_path, rows, change)
    (row,) = kit.only(report, rule).rows
    assert data[row][column] == value


def test_a_bad_row_that_was_filtered_out_is_no_finding(tmp_path):
    rows = labelled()
    rows[2501]["input_ids"][0] = 999
    kit.quiet(
        check(tmp_path, rows, lambda data: data.select([*range(2000), *range(2600, ROWS)]))[0], "token-id-out-of-range"
    )


def test_the_one_row_that_is_too_long(tmp_path):
    rows = labelled()
    rows[1234] = labelled(1, shortest=33, longest=33)[0]
    assert kit.only(check(tmp_path, rows, net=kit.model("gpt2"))[0], "position-out-of-range").rows == (1234,)


@pytest.mark.parametrize(("every", "severity"), [(1, "error"), (10, "warning")])
def test_rows_without_targets_are_counted_over_all_the_data(tmp_path, every, severity):
    rows = labelled()
    for row in rows[::every]:
        row["labels"] = [-100] * len(row["labels"])
    finding = kit.only(check(tmp_path, rows)[0], "nothing-supervised")
    assert (finding.severity, finding.evidence) == (severity, {"rows": ROWS, "empty": ROWS // every})


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_evaluation_rows_that_are_also_trained_on(tmp_path, wrap):
    train, fresh = kit.rows(200, 8), kit.rows(20, 8, seed=5)
    short = [{"input_ids": [7, 8, 2]}] * 3

    def overlaps(held_out):
        report = trainguard.check(kit.trainer(tmp_path, data=wrap(train + short), eval_dataset=wrap(held_out)))
        return [(f.rows, f.evidence["train_rows"]) for f in report.findings if f.rule == "eval-overlaps-train"]

    assert overlaps([*fresh, train[150], train[3]]) == [((20, 21), [150, 3])]
    assert overlaps(fresh + short) == []


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-2, 11), max_size=5), min_size=2, max_size=15).filter(lambda rows: any(rows)))
def test_the_scan_agrees_with_plain_python(rows):
    data = datasets.Dataset.from_dict({"input_ids": [[0], *rows]}).select(range(1, len(rows) + 1))
    scanned = scan_arrow(data, len(rows), lambda column: 10)
    outside = {row for reason, found in scanned.odd.items() if reason[-1] == "outside" for row in found}
    assert outside == {i for i, row in enumerate(rows) if any(not 0 <= value < 10 for value in row)}
    assert scanned.tokens == sum(map(len, rows))


MASKS = {
    "bool": lambda mask: mask.bool(),
    "float": lambda mask: mask.float(),
    "bfloat16": lambda mask: mask.bfloat16(),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_gives_the_same_figures_in_every_dtype(tmp_path, kind):
    def figures(cast):
        def collator(rows):
            batch = kit.collate(rows)
            return batch | {"attention_mask": cast(batch["attention_mask"])}

        report = trainguard.check(kit.trainer(tmp_path, collator=collator, processing_class=kit.tokenizer()))
        return report._summary["train"], report._data.rows, report.checked, report.findings

    expected = figures(lambda mask: mask)
    assert expected[0]["padding"] > 0 and expected[0]["lengths"]["min"] == 5
    assert figures(MASKS[kind]) == expected


@pytest.mark.parametrize("cast", [*MASKS.values(), lambda mask: (1.0 - mask) * -1e9])
def test_only_the_rows_that_are_too_long_are_named_whatever_the_mask(tmp_path, cast):
    def collator(rows):
        batch = kit.collate(rows)
        return batch | {"attention_mask": cast(batch["attention_mask"])}

    data = kit.rows()
    data[6] = kit.rows(1, 40, 40)[0]
    assert kit.stopped(kit.trainer(tmp_path, kit.model("gpt2"), data, collator)).rows == (6,)
