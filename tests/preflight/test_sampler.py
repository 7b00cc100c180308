"""`check` makes the batches that the trainer's own loader would."""

import itertools

import datasets
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

import trainguard
from tests import kit
from trainguard.preflight.scan import reader


def with_loader(folder, make, data=None):
    class Own(hf.Trainer):
        def get_train_dataloader(self):
            return make(self.train_dataset)

    return kit.trainer(folder, data=data, cls=Own)


def batches_of(built, **options):
    seen = []

    @trainguard.rule("test/batches")
    def note(context):
        seen.append(context.batch["input_ids"].tolist())

    report = trainguard.check(built, rules=[note], **options)
    assert report.verdict == "pass", report
    return seen


def test_a_stock_trainer_gets_the_batches_of_its_first_epoch(tmp_path):
    built = kit.trainer(tmp_path)
    expected = [batch["input_ids"].tolist() for batch in kit.trainer(tmp_path).get_train_dataloader()]
    assert batches_of(built) == expected


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return ({key: value[:, :4] for key, value in batch.items()} for batch in self.loader)


class Packs(list):
    def __getitem__(self, index):
        return {"input_ids": [token for row in index for token in list.__getitem__(self, row)["input_ids"]]}


LOADERS = {
    "batch sampler": lambda data: DataLoader(data, batch_sampler=[[3], [0, 5, 9], [2, 1]], collate_fn=kit.collate),
    "sampler": lambda data: DataLoader(data, 3, sampler=[9, 9, 4, 1], collate_fn=kit.collate),
    "packing": lambda data: DataLoader(Packs(data), batch_sampler=[[[0, 1], [2]], [[3, 4]]], collate_fn=kit.collate),
    "ready batches": lambda data: DataLoader([kit.collate(data[:2]), kit.collate(data[2:5])], None),
    "wrapped": lambda data: Wrapped(DataLoader(data, 4, collate_fn=kit.collate)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_of_the_trainers_own(tmp_path, kind):
    expected = [batch["input_ids"].tolist() for batch in LOADERS[kind](kit.rows())]
    assert batches_of(with_loader(tmp_path, LOADERS[kind])) == expected


@pytest.mark.parametrize("count", [16, 3000], ids=["collated whole", "scanned"])
@pytest.mark.parametrize("drawn", [True, False])
def test_a_bad_row_counts_only_if_the_sampler_draws_it(tmp_path, count, drawn):
    order = [row for row in reversed(range(count)) if drawn or row != 11]
    rows = datasets.Dataset.from_list(kit.bad_rows(count))
    report = trainguard.check(
        with_loader(tmp_path, lambda data: DataLoader(data, 64, sampler=order, collate_fn=kit.collate), rows)
    )
    assert "token-id-out-of-range" in report.checked
    assert [f.rows for f in report.findings if f.rule == "token-id-out-of-range"] == [(11,)] * drawn


def test_an_endless_sampler_is_cut_and_that_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "STREAM_ROWS", 40)
    endless = itertools.cycle([[0, 1], [2, 3]])
    report = trainguard.check(
        with_loader(tmp_path, lambda data: DataLoader(data, batch_sampler=endless, collate_fn=kit.collate))
    )
    assert report.coverage.rows == 40
    assert any("first 40 sampled train rows" in entry.reason for entry in report.skipped)


def test_with_drop_last_every_row_is_read_and_no_batch_is_short(tmp_path):
    built = kit.trainer(tmp_path, data=kit.rows(9, 6, 6), args={"dataloader_drop_last": True})
    seen = batches_of(built)
    assert [len(batch) for batch in seen] == [4, 4, 4]
    assert {tuple(row) for batch in seen for row in batch} == {tuple(row["input_ids"]) for row in kit.rows(9, 6, 6)}


def test_a_sampler_that_raises_is_a_finding(tmp_path):
    class Broken(torch.utils.data.Sampler):
        def __iter__(self):
            yield 0
            raise KeyError("length")

    report = trainguard.check(
        with_loader(tmp_path, lambda data: DataLoader(data, 4, sampler=Broken(), collate_fn=kit.collate))
    )
    assert "KeyError: 'length'" in kit.only(report, "batch-build-failed").message
