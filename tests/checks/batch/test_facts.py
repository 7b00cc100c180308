"""Every message of the batch rules, on hand-built facts."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.batch.facts import AcceptedBatch, Alias, BuildFailure, ColumnFault, EmptyData, RowWrite
from trainguard.checks.data.facts import UnseenLabels
from trainguard.core.facts.batch import Batch, Column
from trainguard.core.facts.crash import Crash
from trainguard.core.facts.forward import FailedPass, IndexOutOfRange
from trainguard.core.facts.setup import Framework, ModelFacts, Setup, Table, TokenizerFacts

ROWS = (40, 41)
EMBEDDING = Table("model.embed_tokens", 32000)
LLAMA = Setup(ModelFacts(tokens=EMBEDDING, vocabulary=32000, stock=True, library=True))
CLASSIFIER = Setup(ModelFacts(tokens=EMBEDDING, classes=2, stock=True, library=True))
CUSTOM_LOSS = replace(LLAMA, custom_loss="train.py:30")


def batch(**arrays):
    values = {key: np.asarray(array) for key, array in arrays.items()}
    columns = {key: Column(array.shape, array.dtype.kind == "i", "other") for key, array in values.items()}
    return Batch(columns, values, ROWS)


def shaped(**shapes):
    return batch(**{key: np.ones(shape, int) for key, shape in shapes.items()})


def with_tokenizer(size, added=(), setup=LLAMA):
    """The `added` tokens have the highest ids."""
    names = dict(enumerate(added, size - len(added)))
    source = SimpleNamespace(convert_ids_to_tokens=lambda token_id: names.get(token_id, "ing"))
    return replace(setup, tokenizer=TokenizerFacts(size, 0, 1, frozenset({2}), names, frozenset(), source))


def reason(entries, rule):
    (text,) = [entry.reason for entry in entries if entry.rule == rule]
    return text


class TestBatchBuildFailed:
    RULE = "batch-build-failed"

    @pytest.mark.parametrize(("stage", "name"), [("data set", "dataset"), ("collator", "collator")])
    def test_an_exception(self, stage, name):
        finding = found(self.RULE, BuildFailure(stage, "KeyError: 'text'", "train.py:18", (41,)))
        assert finding.message == f"A batch cannot be built: the {name} raised KeyError: 'text'"
        assert (finding.rows, finding.evidence["stage"]) == ((41,), stage)

    @pytest.mark.parametrize(
        ("kind", "error", "conclusion", "fix"),
        [
            ("none", "RuntimeError: Could not infer dtype of NoneType", "holds None", "Fill in"),
            ("missing", "KeyError: 'labels'", "is missing from some rows", "Add 'labels'"),
            ("text", "ValueError: too many dimensions 'str'", "holds text", "Convert 'labels'"),
            ("ragged", "ValueError: expected sequence of length 87", "has different lengths", "Pad 'labels'"),
        ],
    )
    def test_a_bad_column(self, kind, error, conclusion, fix):
        fault = ColumnFault("labels", kind, "87 and 112")
        finding = found(self.RULE, BuildFailure("collator", error, "train.py:18", (41,), fault))
        assert finding.message.startswith(f"Column 'labels' {conclusion}") and finding.message.endswith(error)
        assert finding.fix.startswith(fix)

    def test_an_empty_dataset(self):
        assert found(self.RULE, EmptyData()).message.startswith("The dataset is empty")


class TestBatchShapeMismatch:
    RULE = "batch-shape-mismatch"

    @pytest.mark.parametrize(
        ("fact", "conclusion"),
        [
            (shaped(input_ids=(2, 0)), "The sequences are empty"),
            (batch(input_ids=np.ones((2, 128))), "input_ids holds floats"),
            (shaped(input_ids=(2, 128), attention_mask=(2, 127)), "Shapes do not match: attention_mask has"),
            (shaped(input_ids=(2, 128), labels=(2, 40)), "Shapes do not match: labels has"),
        ],
    )
    def test_a_library_model_is_stopped_before_its_forward_pass(self, fact, conclusion):
        finding = found(self.RULE, fact, setup=LLAMA)
        assert finding.severity == "error" and finding.message.startswith(conclusion)
        assert_quiet(self.RULE, fact, setup=CUSTOM_LOSS)

    def test_shapes_that_only_look_wrong(self):
        short_labels = shaped(input_ids=(2, 128), labels=(2, 40))
        seq2seq = replace(LLAMA, model=replace(LLAMA.model, encoder_decoder=True))
        assert_quiet(self.RULE, short_labels, setup=seq2seq)
        assert_quiet(self.RULE, replace(short_labels, shortens_logits=True), setup=LLAMA)
        assert_quiet(self.RULE, shaped(input_ids=(2, 8), attention_mask=(2, 1, 8, 8), labels=(2, 8)), setup=LLAMA)

    def test_a_custom_loss_is_judged_once_it_has_raised_about_shapes(self):
        fact = shaped(input_ids=(2, 128), labels=(2, 40))
        error = "ValueError: Expected input batch_size (254) to match target batch_size (78)"
        assert found(self.RULE, Crash(error, fact), setup=CUSTOM_LOSS).message.endswith(f"The step raised {error}")
        assert_quiet(self.RULE, Crash("ZeroDivisionError: division by zero", fact), setup=CUSTOM_LOSS)

    def test_one_of_several_texts_has_a_short_mask(self):
        def pair(length):
            anchor = {"anchor_input_ids": (2, 64), "anchor_attention_mask": (2, 64)}
            return AcceptedBatch(shaped(**anchor, positive_input_ids=(2, 64), positive_attention_mask=(2, length)))

        finding = found(self.RULE, pair(63))
        assert finding.severity == "warning" and finding.message.startswith("The attention mask is too short")
        assert_quiet(self.RULE, pair(64), pair(65), pair(1))


@pytest.mark.parametrize(
    ("column", "restored", "subject", "outcome"),
    [
        ("input_ids", True, "'input_ids' column", "restores the rows"),
        ("pixel_values", False, "'pixel_values' column", "could not restore"),
        (None, True, "rows", "restores the rows"),
    ],
)
def test_collator_mutates_data(column, restored, subject, outcome):
    message = found("collator-mutates-data", RowWrite(column, "train.py:18", ROWS, restored)).message
    assert message.startswith(f"The collator modifies the dataset's {subject} in place") and outcome in message


class TestForwardFailed:
    RULE = "forward-failed"
    FAILURE = FailedPass("ValueError: Labels' sequence length 500 cannot exceed 448", "train.py:52", ROWS, False, {})

    @pytest.mark.parametrize(
        ("fields", "conclusion"),
        [
            ({"rows": (41,), "narrowed": True}, "fails on this row, but not on the rest"),
            ({"narrowed": True}, "fails on these rows, but not on the rest"),
            ({"shapes": {"labels": (2, 500)}}, "fails on a batch with labels of shape (2, 500): ValueError"),
            ({}, "fails: ValueError"),
        ],
    )
    def test_an_exception(self, fields, conclusion):
        message = found(self.RULE, replace(self.FAILURE, **fields)).message
        assert message.startswith(f"The model or its loss {conclusion}")

    @pytest.mark.parametrize("ranges", [{}, {"labels": (0, 7)}])
    def test_a_failed_kernel(self, ranges):
        error = "RuntimeError: CUDA error: device-side assert triggered"
        finding = found(self.RULE, replace(self.FAILURE, error=error, ranges=ranges))
        assert finding.message.startswith("A GPU kernel failed") and "CUDA_LAUNCH_BLOCKING=1" in finding.fix
        assert ("labels 0 to 7" in finding.message) == bool(ranges)


class TestLabelOutOfRange:
    RULE = "label-out-of-range"

    @staticmethod
    def label(value, limit=2, **fields):
        return IndexOutOfRange("label", value, limit, None, "labels", batch(labels=[1, value]), **fields)

    @pytest.mark.parametrize(
        ("value", "limit", "setup", "fix"),
        [
            (2, 2, CLASSIFIER, "num_labels=3"),
            (-1, 2, CLASSIFIER, "Use -100"),
            (-100, 2, CLASSIFIER, "ignore_index"),
            (32000, 32000, LLAMA, "resize_token_embeddings"),
        ],
    )
    def test_a_label_that_reaches_the_loss(self, value, limit, setup, fix):
        finding = found(self.RULE, self.label(value, limit), setup=setup)
        assert finding.message.startswith(f"Label {value} in labels is out of range: the head has {limit} outputs")
        assert (finding.severity, finding.rows[0], fix in finding.fix) == ("error", 41, True)

    @pytest.mark.parametrize(("value", "fix"), [(-100, "labels.clamp(min=0)"), (7, "Filter out")])
    def test_a_label_that_indexes_a_tensor(self, value, fix):
        finding = found(self.RULE, self.label(value, 5, gathered_at="train.py:33"), setup=CUSTOM_LOSS)
        assert finding.message.startswith(f"Index {value} in labels is out of range") and fix in finding.fix
        assert finding.location == "train.py:33"

    def test_a_label_that_was_not_traced(self):
        untraced = self.label(32001, 32000, proven=False)
        assert found(self.RULE, untraced, setup=LLAMA).severity == "warning"
        assert "could not be traced" in reason(judge(self.RULE, untraced, setup=CUSTOM_LOSS).skipped, self.RULE)
        fused = found(self.RULE, replace(untraced, fused=True), setup=CUSTOM_LOSS)
        assert fused.severity == "warning" and "fused loss" in fused.message

    def test_a_label_that_is_only_in_the_validation_split(self):
        finding = found(self.RULE, UnseenLabels(("'neutral'",), ("'negative'", "'positive'"), (3,), "dev.json"))
        assert finding.message.startswith("Label 'neutral' is missing from the training split")


class TestLabelsAliasInputs:
    RULE = "labels-alias-inputs"

    @pytest.mark.parametrize(
        ("outcome", "severity", "consequence"),
        [
            ("intact", "note", "cloned the labels"),
            ("repaired", "warning", "restored the inputs"),
            ("rewritten", "error", "overwrote the original ids"),
            ("untraced", "error", "cannot restore the original ids"),
        ],
    )
    def test_each_outcome(self, outcome, severity, consequence):
        finding = found(self.RULE, Alias("labels", "input_ids", outcome, "train.py:21"), setup=LLAMA)
        assert finding.message.startswith("labels and input_ids share memory")
        assert (finding.severity, consequence in finding.message) == (severity, True)

    @pytest.mark.parametrize(("at_model", "severity"), [(False, "warning"), (True, "error")])
    def test_a_custom_loss_may_still_restore_the_ids(self, at_model, severity):
        alias = Alias("labels", "input_ids", "untraced", "train.py:21", at_model=at_model)
        assert found(self.RULE, alias, setup=CUSTOM_LOSS).severity == severity


class TestPositionOutOfRange:
    RULE = "position-out-of-range"

    @staticmethod
    def length(needed, fact, **fields):
        return IndexOutOfRange("position", needed, 1024, "transformer.wpe", "input_ids", fact, **fields)

    @pytest.mark.parametrize(
        ("setup", "fix"),
        [
            (LLAMA, "max_length=1024"),
            (Setup(ModelFacts(virtual_tokens=20)), "max_length=1004"),
            (Setup(framework=Framework("axolotl")), "Set `sequence_len: 1024`"),
        ],
    )
    def test_a_long_row(self, setup, fix):
        mask = np.arange(1300) < np.array([[1000], [1300]])
        needed = 1300 + setup.model.virtual_tokens
        fact = batch(input_ids=mask.astype(int), attention_mask=mask.astype(int))
        finding = found(self.RULE, self.length(needed, fact), setup=setup)
        assert finding.message.startswith(f"Sequence is too long for the model: the batch needs {needed} positions")
        assert ("prompt-tuning" in finding.message) == bool(setup.model.virtual_tokens)
        assert (finding.rows, fix in finding.fix) == ((41,), True)

    def test_position_ids_that_do_not_restart(self):
        positions = np.stack([np.arange(1025) % 1024, np.arange(1025)])
        finding = found(self.RULE, self.length(1025, batch(input_ids=positions, position_ids=positions)))
        assert finding.rows == (41,) and finding.fix.startswith("Keep position_ids below 1024")

    @pytest.mark.parametrize(
        ("prompt", "generated", "fix"),
        [
            (900, 256, "Set max_completion_length to 124 or less, or remove the prompts of over 768 tokens"),
            (900, 1024, "Set max_completion_length to 124 or less"),
            (1024, 256, "Remove the prompts of over 768 tokens"),
            (1024, 1024, "Keep prompt length plus max_completion_length within 1024 tokens"),
        ],
    )
    @pytest.mark.parametrize(("proven", "verb", "severity"), [(True, "is", "error"), (False, "may be", "warning")])
    def test_a_prompt_and_its_completion(self, prompt, generated, fix, proven, verb, severity):
        index = self.length(prompt + generated, shaped(input_ids=(2, prompt)), generated=generated, proven=proven)
        finding = found(self.RULE, index)
        assert finding.message.startswith(f"Sequence {verb} too long for the model: a prompt of {prompt} tokens")
        assert (finding.severity, finding.fix) == (severity, fix)


class TestTokenIdOutOfRange:
    RULE = "token-id-out-of-range"

    @staticmethod
    def token(value, **fields):
        ids = batch(input_ids=[[1, 450, 2], [1, value, 2]])
        return IndexOutOfRange("token", value, EMBEDDING.rows, EMBEDDING.path, "input_ids", ids, **fields)

    @pytest.mark.parametrize(
        ("value", "setup", "cause"),
        [
            (-100, LLAMA, "padded or masked with -100"),
            (-200, LLAMA, "cannot be negative"),
            (32000, with_tokenizer(32001, ["<pad>"]), "was not resized"),
            (50000, with_tokenizer(50257), "belongs to another model"),
            (50000, with_tokenizer(32000), "tokenized with another model's tokenizer"),
        ],
    )
    def test_each_cause(self, value, setup, cause):
        finding = found(self.RULE, self.token(value), setup=setup)
        assert finding.message.startswith(f"Token id {value}") and cause in finding.message
        assert "in input_ids at position 1 of row 41 is out of range" in finding.message
        assert (finding.severity, set(finding.rows)) == ("error", {41})

    def test_an_id_that_was_not_traced(self):
        untraced = self.token(32000, proven=False)
        finding = found(self.RULE, untraced, setup=LLAMA)
        assert finding.severity == "warning" and "harmless if the model replaces" in finding.message
        assert_quiet(self.RULE, untraced, setup=Setup(ModelFacts(placeholder_ids=frozenset({32000}))))


def test_token_type_out_of_range():
    rule, types = "token-type-out-of-range", batch(token_type_ids=[[0, 0, 0], [0, 0, 1]])
    index = IndexOutOfRange("token type", 1, 1, "roberta.embeddings.token_type_embeddings", "token_type_ids", types)
    assert found(rule, index).message.startswith(
        "Token type 1 in token_type_ids at position 2 of row 41 is out of range"
    )
    assert "could not be traced" in reason(judge(rule, replace(index, proven=False)).skipped, rule)


@pytest.mark.parametrize("rule", ["position-out-of-range", "token-type-out-of-range", "label-out-of-range"])
def test_an_index_of_another_kind_does_not_count_as_a_check(rule):
    report = judge(rule, TestTokenIdOutOfRange.token(32000))
    assert (report.findings, report.checked) == ([], [])
    assert reason(report.not_applicable, rule).startswith("no batch had")


class TestTokenizerExceedsEmbedding:
    RULE = "tokenizer-exceeds-embedding"

    @pytest.mark.parametrize(("count", "ending"), [(1, "'<tool_0>'"), (5, "'<tool_4>'"), (6, "'<tool_4>' or others")])
    def test_added_tokens(self, count, ending):
        setup = with_tokenizer(32000 + count, [f"<tool_{number}>" for number in range(count)])
        message = found(self.RULE, setup, setup=setup).message
        assert message.startswith("The tokenizer is larger than the embedding") and message.endswith(ending)

    def test_a_tokenizer_that_fits_or_adds_only_placeholders(self):
        multimodal = replace(LLAMA, model=replace(LLAMA.model, placeholder_ids=frozenset({32000})))
        for setup in (with_tokenizer(32000), with_tokenizer(32001, ["<image>"], multimodal)):
            assert_quiet(self.RULE, setup, setup=setup)

    def test_it_needs_a_tokenizer_and_an_embedding(self):
        assert reason(judge(self.RULE, LLAMA, setup=LLAMA).not_applicable, self.RULE) == "the run has no tokenizer"
        setup = with_tokenizer(32000, setup=Setup())
        assert "embedding could not be found" in reason(judge(self.RULE, setup, setup=setup).skipped, self.RULE)
