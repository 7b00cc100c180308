import json
from pathlib import Path

import pyarrow
import pytest
import transformers
from tokenizers import processors

from tests import kit
from trainguard.checks.config.readers.read import read_config
from trainguard.core.settings import resolve
from trainguard.engine.bad_input import BadInput, EmptySplit, Reported
from trainguard.engine.reporter import Reporter
from trainguard.preflight.dialects import CLASSIFICATION, SEQ2SEQ
from trainguard.preflight.trainer import check_into

PAIRS = list(zip(kit.texts(), kit.texts(seed=1), strict=True))
SUMMARIES = [{"text": text, "summary": summary} for text, summary in PAIRS]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(dialect, rows, reporter=None, **keys):
    kind, auto = ("bert", "SequenceClassification") if dialect is CLASSIFICATION else ("t5", "Seq2SeqLM")
    kit.model(kind, getattr(transformers, f"AutoModelFor{auto}")).config.save_pretrained("model")
    tokenizer = kit.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", kit.EOS)]
    )
    tokenizer.save_pretrained("model")
    Path("train.json").write_text("\n".join(map(json.dumps, rows)))
    keys = {"model_name_or_path": "model", "train_file": "train.json", "cache_dir": "cache", "bf16": True} | keys
    Path("job.json").write_text(json.dumps(keys))
    return dialect.build(read_config(Path("job.json"), []), scratch=Path("scratch"), reporter=reporter).trainer


def loud(trainer):
    report = check_into(Reporter(), trainer)
    assert report.verdict != "incomplete", report.skipped
    return list(kit.loud(report))


@pytest.mark.parametrize(
    ("labels", "problem", "first"),
    [
        (["yes", "no", "maybe"], "single_label_classification", 2),
        ([0.5, 1.5], "regression", 0.5),
        ([["a", "c"], ["b"]], "multi_label_classification", [1.0, 0.0, 1.0]),
    ],
)
def test_the_labels_decide_the_problem(labels, problem, first):
    rows = [{"a": a, "b": b, "label": labels[at % len(labels)]} for at, (a, b) in enumerate(PAIRS)]
    trainer = build(CLASSIFICATION, rows, max_seq_length=32)
    row = trainer.train_dataset[0]
    assert (trainer.model.config.problem_type, row["label"]) == (problem, first)
    assert (len(row["input_ids"]), row["input_ids"].count(kit.EOS)) == (32, 2)
    assert loud(trainer) == []


def test_named_columns_are_joined_and_an_unlabelled_row_is_found():
    rows = [{"a": a, "b": b, "stars": at % 2 if at else -1} for at, (a, b) in enumerate(PAIRS)]
    trainer = build(CLASSIFICATION, rows, text_column_names="b,a", label_column_name="stars", pad_to_max_length=False)
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]) == "{1} {0} </s>".format(*PAIRS[0])
    assert loud(trainer) == ["label-out-of-range"]


def test_a_length_beyond_the_model_is_found():
    rows = [{"sentence": a, "label": at % 2} for at, (a, _) in enumerate(PAIRS)]
    assert "position-out-of-range" in loud(build(CLASSIFICATION, rows, max_seq_length=40))


def test_summaries_get_the_prefix_and_empty_pairs_are_dropped():
    trainer = build(SEQ2SEQ, [*SUMMARIES, {"text": "w5", "summary": ""}], source_prefix="w9 ")
    assert (len(trainer.train_dataset), trainer.train_dataset[0]["input_ids"][0]) == (16, 9)
    assert loud(trainer) == []


def test_padding_left_in_the_loss_is_found():
    assert "padding-in-loss" in loud(build(SEQ2SEQ, SUMMARIES, ignore_pad_token_for_loss=False))


def test_translation():
    rows = [{"translation": {"en": a, "ro": b}} for a, b in PAIRS]
    trainer = build(SEQ2SEQ, rows, source_lang="en_XX", target_lang="ro")
    assert trainer.processing_class.decode(trainer.train_dataset[0]["labels"]) == f"{PAIRS[0][1]} </s>"
    assert loud(trainer) == []
    with pytest.raises(BadInput, match="'de'"):
        build(SEQ2SEQ, rows, source_lang="en", target_lang="de")


@pytest.mark.parametrize("content", ["\n", "[]"])
def test_an_empty_validation_file_is_not_blamed_on_the_training_file(content):
    Path("held-out.json").write_text(content)
    with pytest.raises(EmptySplit, match=r"held-out.json has no rows") as caught:
        build(SEQ2SEQ, SUMMARIES, Reporter(), validation_file="held-out.json")
    assert (caught.value.split, caught.value.where) == ("eval", "held-out.json")


@pytest.mark.skipif(int(pyarrow.__version__.split(".")[0]) < 27, reason="Arrow's reader crashes on this file")
def test_a_file_that_gives_no_rows_is_explained_before_it_is_called_empty():
    Path("held-out.json").write_text("null\n")
    reporter = Reporter()
    with pytest.raises(Reported):
        build(SEQ2SEQ, SUMMARIES, reporter, validation_file="held-out.json")
    finding = kit.only(reporter.report, "data-file-unreadable")
    assert (finding.split, finding.location) == ("eval", "held-out.json:1")


def test_a_missing_column_is_a_finding():
    reporter = Reporter()
    with pytest.raises(Reported):
        build(SEQ2SEQ, SUMMARIES, reporter, summary_column="abstract")
    assert "abstract" in kit.only(reporter.report, "column-missing").message
    with pytest.raises(BadInput, match="lacks a needed column"):
        build(SEQ2SEQ, SUMMARIES, Reporter(resolve(ignore=["column-missing"])), summary_column="abstract")


@pytest.mark.parametrize(
    ("dialect", "keys", "message"),
    [
        (CLASSIFICATION, {"task_name": "sst3"}, "task_name must be one of"),
        (SEQ2SEQ, {"source_lang": "en"}, "Set both"),
        (SEQ2SEQ, {"max_target_length": 0}, "at least 1"),
        (SEQ2SEQ, {"do_eval": True}, "Missing split 'validation'"),
    ],
)
def test_bad_keys_are_explained(dialect, keys, message):
    with pytest.raises(BadInput, match=message):
        build(dialect, SUMMARIES, **keys)
