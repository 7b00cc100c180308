"""The user's data code sees what it would see unguarded, and the batch that reaches the model is judged."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

from tests import kit

WHOLE_ROWS = {"remove_unused_columns": False}


def test_the_collator_gets_the_original_row_objects(tmp_path):
    data, seen = kit.rows(), []
    for row in data:
        row.update(counts=Counter(row["input_ids"]), image=torch.zeros(1 << 17), itself=row)

    def collate(rows):
        seen.extend(rows)
        return kit.collate(rows)

    images = [row["image"] for row in data]
    report = kit.train(kit.trainer(tmp_path, data=data, collator=collate, args=WHOLE_ROWS))
    assert sorted(map(id, seen)) == sorted(map(id, data))
    assert all(row["image"] is image for row, image in zip(data, images, strict=True))
    assert (kit.loud(report), report.coverage.batches) == ([], 4)


@pytest.mark.parametrize("strided", [False, True])
def test_tensors_that_were_checked_can_still_grow(tmp_path, strided):
    """`Tensor.numpy`, and so `np.asarray`, would forbid that for good."""
    data, made = [{"input_ids": torch.tensor(row["input_ids"])} for row in kit.rows()], []

    def collate(rows):
        batch = kit.collate(rows)
        batch["position_ids"] = batch["attention_mask"].cumsum(1) - 1
        if strided:
            batch = {key: value.repeat_interleave(2, 1)[:, ::2] for key, value in batch.items()}
            batch["labels"] = batch["labels"].contiguous()
        made.extend(batch.values())
        return batch

    report = kit.train(kit.trainer(tmp_path, data=data, collator=collate))
    assert (report.verdict, report.coverage.batches) == ("pass", 4)
    assert all(tensor.untyped_storage().resizable() for tensor in [*made, *(row["input_ids"] for row in data)])


def test_a_collator_that_starts_writing_late_leaves_the_dataset_unchanged(tmp_path):
    data, calls = kit.rows(), []
    before = copy.deepcopy(data)

    def collate(rows):
        calls.append(rows)
        for row in rows if len(calls) > 2 else ():
            row["input_ids"].append(kit.EOS)
        return kit.collate(rows)

    report = kit.train(kit.trainer(tmp_path, data=data, collator=collate, args={"max_steps": 8, **WHOLE_ROWS}))
    assert kit.only(report, "collator-mutates-data")
    assert data == before


def count_visits(row):
    row["visits"] += 1
    row["stats"]["weight"] *= 0.5


def convert_once(row):
    row["input_ids"], row["scores"] = torch.as_tensor(row["input_ids"]), torch.as_tensor(row["scores"])


def lower_the_label(row):
    row["label"] -= 1


def convert_and_shift(row):
    row["scores"] = torch.as_tensor(row["scores"]) + 0.001


def editing_trainer(folder, change):
    def collate(rows):
        for row in rows:
            change(row)
        return kit.collate([{"input_ids": row["input_ids"][row["visits"] % 2 :]} for row in rows])

    data = [{**row, "visits": 0, "stats": {"weight": 1.0}, "scores": [0.1, 0.7], "label": 2} for row in kit.rows()]
    return kit.trainer(folder, data=data, collator=collate, args={"max_steps": 10, **WHOLE_ROWS})


@pytest.mark.parametrize("change", [count_visits, convert_once])
def test_caches_and_counters_that_a_collator_writes_into_rows_are_kept(tmp_path, change):
    kit.assert_unchanged(lambda: editing_trainer(tmp_path, change))


@pytest.mark.parametrize(("change", "column"), [(lower_the_label, "label"), (convert_and_shift, "scores")])
def test_a_changed_label_or_converted_list_is_restored(tmp_path, change, column):
    built = editing_trainer(tmp_path, change)
    before = copy.deepcopy(built.train_dataset)
    assert kit.only(kit.train(built), "collator-mutates-data").evidence == {"column": column}
    assert built.train_dataset == before


def with_loader(folder, make, data=None):
    built = kit.trainer(folder, data=data)
    built.get_train_dataloader = lambda: make(built)
    return built


def test_a_loader_that_skips_failed_batches_gets_the_exception(tmp_path):
    class Rows(list):
        def __getitem__(self, index):
            if index == 5:
                raise OSError("unreadable")
            return super().__getitem__(index)

    class Skipping(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            for _ in range(len(self)):
                try:
                    yield next(batches)
                except OSError as error:
                    caught.append(str(error))

    caught = []
    kit.assert_unchanged(
        lambda: with_loader(tmp_path, lambda _: Skipping(Rows(kit.rows(24)), 4, collate_fn=kit.collate))
    )
    assert caught == ["unreadable"] * 2


class Changing(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            batch["input_ids"] = self.change(batch["input_ids"])
            yield batch


class Opaque:
    def __init__(self, *args, **kwargs):
        self.__batches = list(DataLoader(*args, **kwargs))

    def __len__(self):
        return len(self.__batches)

    def __iter__(self):
        return ({**batch, "input_ids": self.change(batch["input_ids"])} for batch in self.__batches)


@pytest.mark.parametrize("kind", [Changing, Opaque])
def test_the_batch_is_judged_as_the_loader_hands_it_over(tmp_path, kind):
    def build(offset, change):
        def collate(rows):
            batch = kit.collate(rows)
            return {**batch, "input_ids": batch["input_ids"] + offset}

        loader = kind(kit.rows(), 4, collate_fn=collate)
        loader.change = change
        return with_loader(tmp_path, lambda _: loader)

    kit.assert_unchanged(lambda: build(1000, lambda ids: ids - 1000))
    assert kit.stopped(build(0, lambda ids: ids + 1000)).rule == "token-id-out-of-range"


def test_a_copy_of_a_guarded_trainer_trains_its_own_model(tmp_path):
    built = kit.trainer(tmp_path)
    report = kit.train(built)
    trained = kit.outcome(built)[0]
    other = copy.copy(built)
    other.model = other.model_wrapped = kit.model(hidden_size=32)
    assert other.evaluate(kit.rows(4))["eval_loss"] != built.evaluate(kit.rows(4))["eval_loss"]
    assert kit.outcome(built)[0] == trained and report.coverage.batches > 0


def test_a_later_patch_of_the_class_is_called(tmp_path):
    class Own(hf.Trainer):
        pass

    built, calls = kit.trainer(tmp_path, cls=Own), []
    callback = kit.guard(built)
    built.train()
    Own.evaluation_loop = lambda *args, **kwargs: calls.append(1) or hf.Trainer.evaluation_loop(*args, **kwargs)
    built.evaluate(kit.rows(4))
    assert (calls, callback.report.coverage.batches > 0) == ([1], True)
