"""Correct jobs whose data or model count on what the start of training does."""

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit


def on(event, action):
    return type("Own", (hf.TrainerCallback,), {event: lambda *args, **kwargs: action() and None})()


def collator_reads_the_state(folder):
    built = kit.trainer(
        folder, collator=lambda rows: kit.collate(rows[built.state.global_step // built.state.max_steps :])
    )
    return built


def callback_sets_the_length(folder):
    limit = {}

    def collate(rows):
        return {key: value[:, : limit["length"]] for key, value in kit.collate(rows).items()}

    return kit.trainer(folder, collator=collate, callbacks=[on("on_epoch_begin", lambda: limit.update(length=32))])


def callback_orders_the_data(folder):
    class Ordered(list):
        def __getitem__(self, index):
            return super().__getitem__(self.order[index])

    class Orders(hf.TrainerCallback):
        def on_epoch_begin(self, args, state, control, train_dataloader, **kwargs):
            train_dataloader.dataset.order = range(15, -1, -1)

    return kit.trainer(folder, data=Ordered(kit.rows()), callbacks=[Orders()])


def stream_is_told_its_epoch(folder):
    class Stream(torch.utils.data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(kit.rows(seed=self.epoch))

    return kit.trainer(folder, data=Stream())


def callback_unfreezes(folder):
    net = kit.model().requires_grad_(False)
    optimizers = torch.optim.AdamW(net.parameters()), None
    return kit.trainer(folder, net, optimizers=optimizers, callbacks=[on("on_train_begin", net.requires_grad_)])


def cut(inputs):
    return {key: value[:, :32] for key, value in inputs.items()}


class CutsInPreparing(hf.Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs(cut(inputs))


class CutsInTheStep(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, cut(inputs), num_items_in_batch)


def inputs_are_cut(folder):
    return kit.trainer(folder, kit.model("gpt2"), kit.rows(16, 36, 40), cls=CutsInPreparing)


def the_step_cuts(folder):
    return kit.trainer(folder, kit.model("gpt2"), kit.rows(16, 36, 40), cls=CutsInTheStep)


def batch_norm(folder, max_steps=4):
    """The last batch of an epoch has one row."""

    class Net(torch.nn.BatchNorm1d):
        def forward(self, features, labels):
            return {"loss": (super().forward(features) - labels).square().mean()}

    rows = [{"features": torch.randn(3), "labels": torch.randn(3)} for _ in range(17)]
    return kit.trainer(folder, Net(3), rows, None, args={"max_steps": max_steps})


JOBS = [
    collator_reads_the_state,
    callback_sets_the_length,
    callback_orders_the_data,
    stream_is_told_its_epoch,
    callback_unfreezes,
    inputs_are_cut,
    the_step_cuts,
    batch_norm,
]


@pytest.mark.parametrize("build", JOBS)
def test_it_passes_and_then_trains(tmp_path, build):
    built = build(tmp_path)
    report = trainguard.check(built)
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert {"batch-build-failed", "linear-shape-mismatch"} < set(report.checked)
    assert built.train().global_step == 4


def test_a_short_last_batch_counts_where_the_run_gets_to_it(tmp_path):
    with pytest.raises(ValueError, match="more than 1 value"):
        batch_norm(tmp_path, 5).train()
    assert "features of shape (1, 3)" in kit.only(trainguard.check(batch_norm(tmp_path, 5)), "forward-failed").message
    assert trainguard.check(batch_norm(tmp_path, 5), max_rows=9).verdict == "pass"


def test_a_callback_that_would_leave_a_trace_is_not_run(tmp_path):
    built = kit.trainer(tmp_path / "out", callbacks=[on("on_train_begin", (tmp_path / "began").touch)])
    assert trainguard.check(built).verdict == "pass"
    assert not (tmp_path / "began").exists()
