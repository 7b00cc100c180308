"""How batches become examples, and how those are stored."""

import numpy as np
import pytest
import torch
import transformers as hf

from tests import kit
from trainguard.core.facts.setup import ModelFacts
from trainguard.inspection.batch import batch_facts
from trainguard.records.example_file import EXAMPLES, MAX_BYTES, read_examples, write_examples
from trainguard.records.examples import ANSWER_TOKENS, MAX_TOKENS
from trainguard.records.sample import RowSample
from trainguard.records.sections import Example, Examples

CAUSAL = ModelFacts(vocabulary=64, causal=True, takes_mask=True, pad_id=0, placeholder_ids=frozenset({9}))
SEQ2SEQ = ModelFacts(vocabulary=64, encoder_decoder=True)


def sampled(facts, rows=(), **columns):
    (sample := RowSample(32)).add(batch_facts({k: torch.as_tensor(v) for k, v in columns.items()}, rows), facts)
    return sample


def split(facts, rows=(), **columns):
    examples = sampled(facts, rows, **columns).examples()
    return [{key: values.tolist()[0] for key, values in each.columns.items()} for each in examples]


def test_spans_move_with_left_padding():
    padded = {"input_ids": [[0, 0, 5, 6], [5, 6, 7, 8]], "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 1]]}
    first, second = split(ModelFacts(), **padded, start_positions=[3, 3], end_positions=[3, 3])
    assert (first["input_ids"], first["start_positions"], second["end_positions"]) == ([5, 6], 1, 3)


@pytest.mark.parametrize(
    ("facts", "labels", "expected"),
    [
        (ModelFacts(classes=3), [1, 2, -100], [1, 2]),
        (ModelFacts(classes=3, problem_type=""), [0.0, 0.0, 1.0], [0.0, 0.0, 1.0]),
        (SEQ2SEQ, [7, 8, 2], [7, 8, 2]),
        (SEQ2SEQ, [2, -100, -100], [2]),
    ],
)
def test_labels_as_wide_as_the_ids(facts, labels, expected):
    (row,) = split(facts, input_ids=[[5, 6, 0]], attention_mask=[[1, 1, 0]], labels=[labels])
    assert (row["input_ids"], row["labels"]) == ([5, 6], expected)


@pytest.mark.parametrize("options", [{}, {"return_flash_attn_kwargs": True}])
def test_packed_rows_are_split(options):
    batch = hf.DataCollatorWithFlattening(**options)(rows := kit.rows(4))
    found = split(CAUSAL, (0, 1, 2, 3), **batch)
    assert [row["input_ids"] for row in found] == [row["input_ids"] for row in rows]
    assert set(found[0]) == {"input_ids", "labels", "attention_mask"}


def test_a_long_row_keeps_the_start_of_its_answer():
    ids = torch.arange(20_000)[None]
    (example,) = sampled(CAUSAL, input_ids=ids, labels=ids.masked_fill(ids < 9000, -100)).examples()
    kept = example.columns["input_ids"][0].tolist()
    assert (example.is_cut, len(kept), kept[0], kept[-ANSWER_TOKENS - 1]) == (True, MAX_TOKENS, 0, 8999)


def test_joined_image_patches():
    media = {"pixel_values": torch.arange(12.0)[:, None], "image_grid_thw": [[1, 2, 2], [1, 2, 4]]}
    _, second = sampled(CAUSAL, input_ids=[[9, 5, 6], [9, 9, 5]], **media).examples()
    assert second.columns["pixel_values"].flatten().tolist() == list(range(4, 12))
    unassigned = sampled(CAUSAL, input_ids=[[5, 5, 6], [9, 9, 9]], **media)
    assert not unassigned.examples() and "pixel_values cannot be assigned" in unassigned.why_none


@pytest.mark.parametrize("count", [100, 512, 1000])
@pytest.mark.parametrize("classes", [2, 3, 4])
def test_the_sample_is_spread_over_sorted_and_alternating_classes(count, classes):
    numbers = np.array([row["x"] for row in split(ModelFacts(), x=torch.arange(count))])
    for labels in (numbers % classes, numbers * classes // count):
        assert np.bincount(labels, minlength=classes).min() >= 32 / classes - 3


def test_spectrograms_are_stored_compactly(tmp_path):
    features = np.full((48, 1, 80, 3000), -0.5, np.float32)
    features[..., :1500] = np.random.default_rng(0).uniform(-0.5, 1.5, (48, 1, 80, 1500))
    rows = [Example({"input_features": each, "labels": np.array([[50_000, 2]])}) for each in features]
    write_examples(Examples(rows[:32], rows[32:]), tmp_path)
    found = read_examples(tmp_path)
    assert (len(found.held_out), len(found.training)) == (32, 16)
    assert np.abs(found.held_out[3].columns["input_features"] - features[3]).max() < 0.005
    assert found.held_out[3].columns["labels"].dtype == np.int64


@pytest.mark.parametrize(("values", "kept"), [(300_000, 6), (5_000_000, 0)])
def test_the_limit_holds_whatever_the_rows_hold(tmp_path, values, kept):
    noise = np.random.default_rng(0).normal(0, 1e9, (1, values)).astype(np.float32)
    noise[0, :2] = np.nan, np.inf
    rows = [Example({"x": noise})] * (32 if kept else 1)
    write_examples(Examples(rows, rows[:16]), tmp_path)
    found = read_examples(tmp_path)
    assert (tmp_path / EXAMPLES).stat().st_size <= MAX_BYTES
    assert (len(found.held_out) + len(found.training), bool(found.why_none)) == (kept, not kept)
    assert all(np.array_equal(each.columns["x"], noise, equal_nan=True) for each in found.held_out)
