"""Each message and threshold of the data family, on hand-built facts."""

from dataclasses import replace

import numpy as np
import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.data.facts import (
    AbsentColumns,
    ChatMismatch,
    DroppedContent,
    DroppedRows,
    FileProblem,
    Misread,
    Overlap,
    SplitFiles,
    Truncation,
    Unreadable,
)
from trainguard.core.facts.answers import Document, Documents
from trainguard.core.facts.batch import Batch, Column
from trainguard.core.facts.setup import Framework, Hyperparameters, ModelFacts, Setup
from trainguard.core.facts.supervision import Supervision


def assert_says(finding, severity, start, *parts):
    assert (finding.severity, finding.message[: len(start)]) == (severity, start)
    assert [part for part in parts if part not in f"{finding.message} {finding.fix}"] == []


TRUNCATED, EOS = "answers-truncated", 2
STOPS = Setup(model=ModelFacts(stop_ids=frozenset({EOS})))
AXOLOTL = replace(STOPS, framework=Framework("axolotl", 32))


def truncation(cut, lost=0, rows=1000, enough=900):
    return Truncation(rows=rows, limit=512, too_long=cut, cut=cut, lost=lost, enough=enough, examples=(3, 17))


def test_answers_that_the_trainer_will_truncate():
    assert_quiet(TRUNCATED, truncation(49))
    assert "keeps all answers whole" in found(TRUNCATED, truncation(8, rows=99)).fix
    assert "keeps at least 99% of the answers whole" in found(TRUNCATED, truncation(8, rows=100)).fix
    start = "Answers are truncated: max_length 512 cuts the answer in"
    assert_says(found(TRUNCATED, truncation(50)), "warning", start, "50 of 1,000 rows (5%)", "Set max_length to 900")
    assert_says(found(TRUNCATED, truncation(800, 500)), "warning", start, "500 of them lose the whole answer")
    assert_says(found(TRUNCATED, truncation(800, 501)), "error", start)
    assert_says(found(TRUNCATED, truncation(50), setup=AXOLOTL), "warning", "Answers are truncated: sequence_len")


@pytest.mark.parametrize(("rows", "cut"), [(256, 64), (8, 4)])
def test_answers_that_the_trainer_has_truncated(rows, cut):
    assert_quiet(TRUNCATED, truncation(cut - 1, rows=rows, enough=None))
    finding = found(TRUNCATED, truncation(cut, rows=rows, enough=None))
    assert_says(finding, "warning", "Answers are truncated", "Raise max_length", "and fails if most")


def documents(rows, cut, are_the_last=False):
    ids = [[7] * 32 if row < cut else [7] * 19 + [EOS] for row in range(rows)]
    each = (Document(np.array(tokens), np.arange(10, len(tokens)), (row,)) for row, tokens in enumerate(ids))
    return Documents(tuple(each), are_the_last)


@pytest.mark.parametrize(("rows", "cut", "are_the_last"), [(8, 4, False), (40, 10, False), (200, 10, True)])
def test_answers_that_fill_the_limit_of_a_framework(rows, cut, are_the_last):
    assert_quiet(TRUNCATED, documents(rows, cut - 1, are_the_last), setup=AXOLOTL)
    finding = found(TRUNCATED, documents(rows, cut, are_the_last), setup=AXOLOTL)
    assert_says(finding, "warning", "Answers are truncated: sequence_len 32", f"{cut} of the first {rows} rows")


def test_fewer_than_eight_rows_of_a_framework_are_too_few():
    assert_quiet(TRUNCATED, documents(7, 7), setup=AXOLOTL)


def supervision(rows, kind):
    width = max(map(len, rows))
    ids = np.array([[*row, *[-100] * (width - len(row))] for row in rows])
    batch = Batch({"labels": Column(ids.shape, "int64", True, -100, 7)}, {"labels": ids})
    return Supervision(batch, ids, ids >= 0, kind, (ids >= 0) & (np.arange(width) >= 4))


def test_answers_that_end_at_one_length_without_a_stop_token():
    def rows(count, cut):
        return supervision([[7] * 32] * cut + [[7] * 19 + [EOS]] * (count - cut), "causal")

    assert_quiet(TRUNCATED, rows(64, 15), setup=STOPS)
    assert_quiet(TRUNCATED, rows(63, 40), setup=STOPS)
    finding = found(TRUNCATED, rows(64, 16), setup=STOPS)
    assert_says(finding, "warning", "Answers are truncated: 16 of 64 end at exactly 32 tokens", "lost the stop token")


def test_decoder_labels_that_pile_up_at_a_round_length():
    def rows(limit, near):
        lengths = [limit] * 16 + [limit - 1] * near + [5 + row % 8 for row in range(48 - near)]
        return supervision([[7] * (length - 1) + [EOS] for length in lengths], "seq2seq")

    assert_quiet(TRUNCATED, rows(31, 7), setup=STOPS)
    assert_quiet(TRUNCATED, rows(32, 8), setup=STOPS)
    finding = found(TRUNCATED, rows(32, 7), setup=STOPS)
    assert_says(finding, "warning", "Answers are truncated: 16 of 64 end at exactly 32 tokens", "just below")


THOUGHT = "First, add the two numbers."


@pytest.mark.parametrize(
    ("parts", "example", "keys", "what", "fix"),
    [
        (("tool calls", "tools"), "get_weather", (), "the assistant's tool calls and the tool definitions", "content"),
        (("reasoning",), THOUGHT, ("content",), "the reasoning of the last answer", "Set chat_template_path"),
        (("reasoning",), THOUGHT, ("thinking", "reasoning_content"), "the reasoning", "Move the reasoning from 'thi"),
        (("system",), "You are a tutor.", (), "the system turn", "first user message"),
    ],
)
def test_content_that_the_template_drops(parts, example, keys, what, fix):
    finding = found("chat-content-dropped", DroppedContent(parts, 3, frozenset(), example, *keys))
    assert_says(finding, "warning", f"The chat template leaves out {what}", fix, example)


SHAREGPT = {"names": ("human", "gpt"), "meant": ("user", "assistant")}


@pytest.mark.parametrize(
    ("effect", "fields", "severity", "start", "fix"),
    [
        ("dropped", SHAREGPT, "error", "The chat template leaves out the text of 'human' and 'gpt'", "Rename the role"),
        ("dropped", SHAREGPT | {"stops": False}, "warning", "The chat template leaves out the text", "Rename the role"),
        ("rejected", {"names": ("system",), "cause": "No system role"}, "error", "The chat template rejects", "merge"),
        ("unread", {"names": ("from", "value")}, "error", "The chat template ignores the message keys", "'content'"),
        ("copied", SHAREGPT | {"has_assistant": False}, "error", "Wrong role names", "'gpt' to 'assistant'"),
        ("copied", {"names": ("User",), "meant": ("user",)}, "warning", "Wrong role names", "'User' to 'user'"),
    ],
)
def test_roles_that_the_template_does_not_know(effect, fields, severity, start, fix):
    assert_says(
        found("chat-role-unknown", ChatMismatch(effect, row=5, texts=frozenset(), **fields)), severity, start, fix
    )


@pytest.mark.parametrize(
    ("present", "wanted", "options", "text"),
    [
        (("prompt", "completions"), (("text",), ("prompt", "completion")), {}, "Rename 'completions' to 'completion'"),
        (("id", "body"), (("text",),), {"fallback": "id"}, "would train on the first column, 'id'"),
        (("review", "label"), (("sentence",),), {"setting": "text_column_names"}, "or set text_column_names"),
    ],
)
def test_a_missing_column(present, wanted, options, text):
    finding = found("column-missing", AbsentColumns(present, wanted, "train.csv:1", **options))
    assert_says(finding, "error", "Missing column: the run needs", text)


def test_a_file_that_cannot_be_loaded():
    problem = FileProblem(
        "train.jsonl:1", "line 1 has a comma after the row", "delete the comma at the end of each line"
    )
    assert_says(found("data-file-unreadable", Unreadable(problem)), "error", "The data cannot be loaded", "Delete the")


@pytest.mark.parametrize(
    ("cause", "fix", "severity"),
    [
        ("line 5 spells the key 'Text', so 'text' is None there", "spell it 'text' in every row", "error"),
        ("line 5 repeats the header, which becomes a row", "keep only the first header", "warning"),
    ],
)
def test_a_file_that_is_misread(cause, fix, severity):
    finding = found("data-file-misread", Misread(FileProblem("train.csv:5", cause, fix, fatal=severity == "error")))
    assert_says(finding, severity, f"The data is not read as intended: {cause}", fix[1:])
    assert finding.fix[0].isupper()


def test_training_and_test_files_in_one_split():
    merged = found("data-file-misread", SplitFiles("train", ("data/train.csv", "data/test.csv")))
    assert_says(merged, "warning", "Training and held-out files are merged")
    assert_quiet("data-file-misread", SplitFiles("train", ("data/train-0.csv", "data/train-1.csv")))


def test_evaluation_rows_that_are_training_rows():
    pairs = tuple((row, 40 + row) for row in range(10))
    assert_quiet("eval-overlaps-train", Overlap(1001, pairs))
    finding = found("eval-overlaps-train", Overlap(1000, pairs))
    assert_says(finding, "warning", "The evaluation set overlaps the training set: 10 of 1,000")


@pytest.mark.parametrize(
    ("shared", "distinct", "twins", "steps", "severities"),
    [
        (50, 100, 0, 16, ["warning"]),
        (50, 100, 0, 15, []),
        (50, 99, 0, 16, []),
        (1, 20_000, 0, 16, ["warning"]),
        (1, 5000, 0, 16, ["note"]),
        (30, 9999, 10_000, 16, ["note"]),
        (50, 9999, 10_000, 16, ["warning"]),
        (30, 10_000, 10_000, 16, ["warning"]),
    ],
)
def test_a_run_warns_of_an_overlap_unless_it_is_a_trial_or_may_be_chance(shared, distinct, twins, steps, severities):
    overlap = Overlap(50, tuple((row, row) for row in range(shared)), 20_000, distinct, twins)
    report = judge("eval-overlaps-train", overlap, setup=Setup(hyperparameters=Hyperparameters(steps=steps)))
    assert [finding.severity for finding in report.findings] == severities
    assert ("eval-overlaps-train" in report.checked) == bool(severities)


@pytest.mark.parametrize(
    ("too_long", "enough", "cause", "fix"),
    [
        (25, 1400, "too long for max_length 1,024", "Set max_length to 1400"),
        (50, None, "too long for max_length 1,024", "Raise max_length"),
        (24, None, "none of their tokens is in the loss", "Make sure that each row has an answer"),
    ],
)
def test_rows_that_the_trainer_drops(too_long, enough, cause, fix):
    assert_quiet("rows-dropped", DroppedRows(1001, 50, 1024, too_long, enough, (2, 9)))
    finding = found("rows-dropped", DroppedRows(1000, 50, 1024, too_long, enough, (2, 9)))
    assert_says(finding, "warning", "The trainer drops 50 of 1,000 rows (5%)", cause, fix)


@pytest.mark.parametrize("rule", [TRUNCATED, "rows-dropped", "chat-role-unknown", "chat-content-dropped"])
def test_a_trainer_that_prepares_no_rows_is_not_applicable(rule):
    assert {entry.rule: entry.reason for entry in judge(rule).not_applicable}[rule].startswith("the trainer")
