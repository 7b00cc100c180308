"""Faults are named with their rows when a subclass or a callback takes part in loading or evaluating."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader, Dataset

import trainguard
from tests import kit

EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}


def with_bad_id(row):
    data = kit.rows()
    data[row]["input_ids"][1] = kit.VOCAB + 9
    return data


class Corrupt(Dataset):
    def __init__(self, bad, count=16):
        self.rows, self.bad = kit.rows(count), bad

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("the file is corrupt")
        return self.rows[index]


class OwnSampling(hf.Trainer):
    def get_batch_samples(self, *args, **kwargs):
        return super().get_batch_samples(*args, **kwargs)


class OwnEvaluationLoop(hf.Trainer):
    def evaluation_loop(self, *args, **kwargs):
        return super().evaluation_loop(*args, **kwargs)


class OwnLoader(hf.Trainer):
    class Loader(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    def get_train_dataloader(self):
        return self.Loader(self.train_dataset, 4, collate_fn=self.data_collator)


class OwnEvaluate(hf.Trainer):
    def evaluate(self, *args, **kwargs):
        for batch in self.get_eval_dataloader():
            self.prediction_step(self.model, batch, prediction_loss_only=True)
        return {}


def read_a_batch(built):
    next(iter(built.callback_handler.train_dataloader))


def take_an_extra_step(built):
    built.training_step(built.model, kit.collate(kit.rows(2)))


@pytest.mark.parametrize("action", [read_a_batch, take_an_extra_step])
@pytest.mark.parametrize(
    ("data", "rule", "row"), [(with_bad_id(1), "token-id-out-of-range", 1), (Corrupt({1}), "batch-build-failed", 1)]
)
def test_a_callback_does_not_put_batches_out_of_step_with_their_rows(tmp_path, action, data, rule, row):
    built = kit.trainer(tmp_path, data=data)
    built.add_callback(kit.AfterFirstStep(lambda: action(built)))
    finding = kit.stopped(built)
    assert (finding.rule, finding.rows) == (rule, (row,))


def test_a_callback_that_was_added_late_names_a_failure_in_custom_sampling(tmp_path):
    built = kit.trainer(tmp_path, data=Corrupt({9}), cls=OwnSampling)
    callback = kit.guard(built)
    with pytest.raises(trainguard.TrainGuardError):
        built.train()
    assert kit.only(callback.report, "batch-build-failed").rows == (9,)


@pytest.mark.parametrize("cls", [OwnSampling, OwnLoader])
def test_rows_are_named_in_a_batch_without_ids(tmp_path, cls):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    net = hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=8, patch_size=4, num_labels=3))
    data = [{"pixel_values": torch.randn(3, 8, 8), "labels": 7 if row == 9 else 0} for row in range(16)]
    finding = kit.stopped(kit.trainer(tmp_path, net, data, None, cls=cls))
    assert (finding.rule, finding.rows) == ("label-out-of-range", (9,))


def test_prediction_step_is_guarded_outside_the_evaluation_loop(tmp_path):
    finding = kit.stopped(kit.trainer(tmp_path, cls=OwnEvaluate, eval_dataset=with_bad_id(9), args=EVALUATES))
    assert (finding.rule, finding.step, finding.split) == ("token-id-out-of-range", 2, "eval")
    kit.assert_unchanged(lambda: kit.trainer(tmp_path, cls=OwnEvaluate, eval_dataset=kit.rows(), args=EVALUATES))


def test_a_custom_evaluation_loop_counts_each_batch_once(tmp_path):
    built = kit.trainer(tmp_path, cls=OwnEvaluationLoop, eval_dataset=kit.rows())
    callback = trainguard.attach(built)
    built.evaluate()
    assert (callback.report.coverage.batches, callback.report.coverage.rows) == (4, 16)


@pytest.mark.parametrize("extra", [{"weights": torch.ones(4)}, np.ones(4), [None] * 4, (1, 2)])
def test_the_first_evaluation_is_tried_with_any_column_that_pickles(tmp_path, extra):
    class TakesExtra(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            inputs.pop("extra")
            return super().compute_loss(model, inputs, *args, **kwargs)

    def collate(rows):
        return {**kit.collate(rows), "extra": extra}

    args = {**EVALUATES, "max_steps": 1, "eval_steps": 100}
    built = kit.trainer(tmp_path, collator=collate, cls=TakesExtra, eval_dataset=with_bad_id(9), args=args)
    assert kit.stopped(built, severity={"eval-would-fail": "error"}).rows == (9,)


def test_check_names_only_the_rows_that_fail_however_many_do(tmp_path):
    bad = range(1, 120, 5)
    report = trainguard.check(kit.trainer(tmp_path, data=Corrupt(bad, 120)))
    rows = kit.only(report, "batch-build-failed").rows
    assert len(rows) == 20 and set(rows) < set(bad)


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize(("size", "first_row", "first_call"), [(1, 0, 1), (4, 3, 1), (4, 0, 2)])
def test_a_write_is_undone_wherever_the_dataset_keeps_its_rows(tmp_path, kept, size, first_row, first_call):
    rows, calls = kit.rows(), []

    class Elsewhere(Dataset):
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            return rows[index] if kept else copy.deepcopy(rows[index])

    def collate(features):
        calls.append(None)
        for row in features[first_row:] if len(calls) >= first_call else ():
            row["input_ids"].append(kit.EOS)
        return kit.collate(features)

    args = {"per_device_train_batch_size": size}
    report = kit.train(kit.trainer(tmp_path, data=Elsewhere(), collator=collate, args=args))
    assert rows == kit.rows()
    assert kit.loud(report) == ["collator-mutates-data"] * kept
