"""collator-mutates-data and batch-build-failed."""

import copy

import datasets
import numpy as np
import pytest
import torch
from transformers import DataCollatorWithPadding

import trainguard
from tests import kit

MUTATES, BUILD_FAILED = "collator-mutates-data", "batch-build-failed"


def rotate(rows):
    for row in rows:
        row["input_ids"][0] = 5 + row["input_ids"][0] % 50
    return kit.collate(rows)


@pytest.mark.quick
def test_a_collator_that_writes_into_its_rows_is_a_warning(tmp_path):
    assert kit.loud(kit.train(kit.trainer(tmp_path, collator=rotate), select=[MUTATES])) == [MUTATES]
    copying = kit.trainer(tmp_path, collator=lambda rows: rotate(copy.deepcopy(rows)))
    kit.quiet(kit.train(copying, select=[MUTATES]), MUTATES)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("wrap", [list, kit.Stream])
def test_the_dataset_is_restored(tmp_path, kind, wrap):
    def run(collator, guarded):
        data = [{"input_ids": kind(row["input_ids"])} for row in kit.rows()]
        built = kit.trainer(tmp_path, data=wrap(data), collator=collator, args={"max_steps": 8})
        report = kit.train(built) if guarded else built.train()
        return report, kit.outcome(built), [list(row["input_ids"]) for row in data]

    healthy, expected, whole = run(lambda rows: rotate(copy.deepcopy(rows)), True)
    kit.quiet(healthy, MUTATES)
    assert run(rotate, False)[1] != expected
    report, repaired, data = run(rotate, True)
    assert (repaired, data) == (expected, whole)
    assert kit.only(report, MUTATES).evidence["column"] == "input_ids"


class Fresh(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return kit.rows()[index]


@pytest.mark.parametrize(
    "data",
    [
        Fresh,
        lambda: datasets.Dataset.from_list(kit.rows()),
        lambda: datasets.Dataset.from_list(kit.rows()).with_format("torch"),
        lambda: datasets.Dataset.from_list(kit.rows()).to_iterable_dataset(),
    ],
)
def test_rows_built_on_each_read_may_be_changed(tmp_path, data):
    def pop(rows):
        return rotate([{"input_ids": row.pop("input_ids")} for row in rows])

    report = kit.assert_unchanged(
        lambda: kit.trainer(tmp_path, data=data(), collator=pop, args={"remove_unused_columns": False})
    )
    kit.quiet(report, MUTATES)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("value", "words"), [(None, "holds None"), ([1, 2], "different lengths")])
def test_a_bad_value_is_named_with_row_and_column_at_its_own_step(tmp_path, workers, value, words):
    data = [{**row, "labels": row["input_ids"]} for row in kit.rows(shortest=8, longest=8)]
    data[9]["labels"] = value
    collator = DataCollatorWithPadding(kit.tokenizer())
    built = kit.trainer(tmp_path, data=data, collator=collator, args={"dataloader_num_workers": workers})
    built._get_train_sampler = torch.utils.data.SequentialSampler
    assert kit.only(trainguard.check(built), "batch-build-failed").rows == (9,)
    finding = kit.stopped(built)
    assert (finding.rule, finding.rows, finding.step) == ("batch-build-failed", (9,), 3)
    assert "'labels'" in finding.message
    assert words in finding.message
    assert built.state.global_step == 2


class Broken(Fresh):
    def __getitem__(self, index):
        if index == 6:
            raise KeyError("lost")
        return super().__getitem__(index)


@pytest.mark.quick
def test_a_dataset_that_raises(tmp_path):
    with pytest.raises(trainguard.TrainGuardError) as caught:
        kit.train(kit.trainer(tmp_path, data=Broken()))
    assert isinstance(caught.value.__cause__, KeyError)
    assert caught.value.findings[0].rows == (6,)
    assert caught.value.findings[0].location.endswith(kit.line_of(Broken.__getitem__, "raise"))
    kit.quiet(kit.train(kit.trainer(tmp_path, data=Fresh()), select=[BUILD_FAILED]), BUILD_FAILED)


@pytest.mark.parametrize("settings", [{"on_error": "warn"}, {"ignore": ["batch-build-failed"]}])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_original_exception_is_never_swallowed(tmp_path, settings, streamed):
    data = kit.Stream(Broken()[index] for index in range(16)) if streamed else Broken()
    with pytest.raises(KeyError, match="lost"):
        kit.train(kit.trainer(tmp_path, data=data), **settings)
