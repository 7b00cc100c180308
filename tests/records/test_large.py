"""Reading a dataset, and finding an earlier run, cost about the same at any size."""

import os
import tracemalloc

import datasets
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from trainguard.engine import run_folder
from trainguard.records import record
from trainguard.records.runs import MAX_RECENT, find_runs
from trainguard.records.stored_rows import MAX_ROW_BYTES, MAX_ROWS, stored_rows


def test_a_subset_of_millions_of_rows():
    data = Subset(TensorDataset(torch.zeros(1, 4).expand(4_000_000, 4)), range(3_000_000))
    tracemalloc.start()
    try:
        found, (_, peak) = stored_rows(data), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (found.count, len(found.rows)) == (3_000_000, MAX_ROWS) and peak < 8 << 20


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_nested_subsets_of_a_shuffled_dataset(kind):
    data = datasets.Dataset.from_dict({"number": range(20)}).shuffle(0)
    data = Subset(Subset(data, range(4, 20)), kind([5, -1, 0, 9]))
    found = stored_rows(data)
    assert [row["number"] for row in found.rows] == [data[number]["number"] for number in found.numbers]
    assert stored_rows(Subset(data, kind([4]))) is None


def test_rows_as_large_as_videos_are_only_counted():
    found = stored_rows([{"video": bytes(MAX_ROW_BYTES + 1)}] * 20)
    assert (found.count, found.rows) == (20, [])


def test_old_runs_of_an_output_folder_are_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [run_folder.create(tmp_path / "out") for _ in range(5 * MAX_RECENT)]
    for run in runs:
        record.write(record.Record(run.began, began=run.began), run.path / record.FINAL)
    record.write(record.Record(resumed := runs[-1].began + 1000, began=resumed), runs[0].path / record.name_for(2))
    os.utime(runs[0].path, (resumed, resumed))
    tied = find_runs(tmp_path / "out", tmp_path / "out", None, None).tied
    assert len(tied) == len(runs) and sum("records" in vars(run) for run in tied) <= 2 * MAX_RECENT
    assert [run.folder for run in tied[:2]] == [runs[0].place, runs[-1].place]
