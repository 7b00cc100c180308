"""The order of the calls in a hand-written loop: gradients, modes and the schedule."""

import gc

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, get_scheduler

from tests import kit
from tests.runtime.test_loop import Loop, fresh_accelerator  # noqa: F401

CORRECT = "train forward backward step schedule zero"


def run(calls=CORRECT, *, between="", epochs=2, schedule=None, net=None, **options):
    """`calls` are made for each batch, and `between` after each epoch. Returns the report once the guard is gone."""
    loop = Loop(net=net, data=kit.rows(48), **options)
    model, optimizer, accelerator, state = loop.model, loop.optimizer, loop.accelerator, {}
    scheduler = schedule and schedule(optimizer.optimizer)
    watch = loop.watch

    def evaluate():
        with torch.no_grad():
            for batch in watch(loop.held_out):
                model(**batch)

    actions = {
        "train": model.train,
        "eval": model.eval,
        "evaluate": evaluate,
        "forward": lambda: state.update(loss=model(**state["batch"]).loss),
        "backward": lambda: accelerator.backward(state["loss"]),
        "bare": lambda: state["loss"].backward(),
        "step": lambda: optimizer.step(),
        "schedule": lambda: scheduler and scheduler.step(),
        "zero": optimizer.zero_grad,
        "fill": lambda: optimizer.zero_grad(set_to_none=False),
        "data": lambda: [p.grad.data.zero_() for p in model.parameters()],
    }
    for _ in range(epochs):
        for state["batch"] in watch(loop.loader):
            with accelerator.accumulate(model):
                for name in calls.split():
                    actions[name]()
        for name in between.split():
            actions[name]()
    report = loop.guard.report
    loop.guard = loop.watch = watch = None
    gc.collect()
    return report


@pytest.mark.parametrize(
    ("calls", "accumulation", "said"),
    [
        pytest.param("forward backward step", 1, "never cleared", marks=pytest.mark.quick),
        ("forward backward zero step", 1, "cleared the gradients of 4 of 4"),
        ("forward backward fill step", 1, "cleared the gradients of 4 of 4"),
        ("zero forward backward step", 3, "cleared the gradients of 8 of 12"),
        ("forward backward zero", 1, "trained: optimizer.step() is never called"),
        ("forward", 1, "backward() and optimizer.step() are never called"),
        ("forward bare step zero", 2, "not divided by the 2 accumulation steps"),
    ],
)
def test_gradients_that_are_not_used_once(calls, accumulation, said):
    report = run(calls, gradient_accumulation_steps=accumulation)
    assert kit.loud(report) == ["gradients-mishandled"]
    assert said in kit.only(report, "gradients-mishandled").message


@pytest.mark.parametrize(
    ("calls", "accumulation"),
    [
        (CORRECT, 3),
        pytest.param("zero forward backward step", 1, marks=pytest.mark.quick),
        ("forward zero backward step", 1),
        ("forward backward step fill", 3),
        ("forward backward step data", 1),
        ("forward backward zero forward backward step zero", 1),
        ("forward bare step zero", 1),
    ],
)
def test_gradients_that_are_used_once(calls, accumulation):
    kit.quiet(run(calls, gradient_accumulation_steps=accumulation), "gradients-mishandled")


def test_one_step_per_epoch_outside_the_watched_loader():
    report = run("forward backward", between="step zero", epochs=3)
    assert kit.loud(report) == []
    assert "gradients-mishandled" in {entry.rule for entry in report.skipped}


PLAIN = "forward backward step zero"


@pytest.mark.parametrize(
    ("calls", "between", "net", "said"),
    [
        (PLAIN, "eval evaluate", None, "after earlier ones in train mode"),
        (PLAIN, "evaluate", None, "evaluated in train mode"),
        (PLAIN, "eval evaluate train", None, None),
        (f"eval {PLAIN}", "", None, None),
    ],
)
def test_modes(calls, between, net, said):
    report = run(calls, between=between, net=net)
    if said is None:
        kit.quiet(report, "train-mode-wrong")
    else:
        assert (kit.loud(report), said in report.findings[0].message) == (["train-mode-wrong"], True)


def test_the_mode_of_a_model_without_dropout_does_not_matter():
    report = run(PLAIN, between="eval evaluate", net=kit.model(attention_dropout=0.0))
    assert report.findings == []
    assert "train-mode-wrong" in {entry.rule for entry in report.not_applicable}


def linear(steps, warmup=0):
    return lambda optimizer: get_scheduler("linear", optimizer, warmup, steps)


def cosine(length):
    return lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)


@pytest.mark.parametrize(
    ("options", "rule", "said"),
    [
        ({"schedule": linear(8)}, "schedule-misfits-run", "past its end"),
        ({"schedule": cosine(2)}, "schedule-misfits-run", "past its end"),
        ({"schedule": linear(24, 4), "calls": PLAIN}, "schedule-misfits-run", "never stepped"),
        ({"schedule": linear(24), "calls": PLAIN}, "schedule-misfits-run", "never stepped"),
        ({"schedule": linear(24), "calls": PLAIN, "between": "schedule"}, "schedule-misfits-run", "once an epoch"),
        ({"schedule": linear(500, 100)}, "schedule-misfits-run", "of warm-up"),
        ({"schedule": linear(96)}, "run-ended-early", "24 of the 96"),
    ],
)
def test_a_schedule_that_misfits(options, rule, said):
    report = run(**options)
    assert (kit.loud(report), said in kit.only(report, rule).message) == ([rule], True)


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": linear(24, 4)},
        {"schedule": cosine(2), "calls": PLAIN, "between": "schedule"},
        {"schedule": linear(2), "calls": PLAIN, "between": "schedule"},
        {"schedule": linear(96), "between": "eval evaluate"},
    ],
)
def test_a_schedule_that_fits_or_is_stopped_early(options):
    kit.quiet(run(**options), "schedule-misfits-run")


@pytest.mark.parametrize("order", [("attention_mask", "token_type_ids"), ("token_type_ids", "attention_mask")])
def test_columns_that_are_passed_by_position(order):
    def collate(rows):
        return (batch := kit.labelled(rows)) | {"token_type_ids": torch.zeros_like(batch["input_ids"])}

    loop = Loop(net=kit.classifier(), data=kit.topics(), collator=collate)
    for batch in loop.watch(loop.loader):
        loop.model(batch["input_ids"], *map(batch.get, order), labels=batch["labels"])
    assert kit.loud(loop.guard.report) == ["arguments-swapped"] * (order[0] != "attention_mask")
    assert "arguments-swapped" in loop.guard.report.checked


@pytest.mark.parametrize("shifts", [False, True])
def test_a_decoder_that_is_fed_its_labels(shifts):
    def loss(model, batch):
        labels = batch["labels"]
        fed = model.prepare_decoder_input_ids_from_labels(labels) if shifts else labels.clamp(min=0)
        return model(**batch, decoder_input_ids=fed).loss

    (loop := Loop(net=kit.model("t5", AutoModelForSeq2SeqLM))).run(loss)
    assert kit.loud(loop.guard.report) == ["label-shift"] * (not shifts)
    assert {"label-shift", "decoder-start-mismatch"} <= set(loop.guard.report.checked)


def test_a_pass_that_only_collects_gradients_before_training():
    loop = Loop(data=kit.rows(48))
    for batch in loop.watch(loop.loader):
        loop.accelerator.backward(loop.model(**batch).loss)
        loop.optimizer.zero_grad()
    loop.run()
    kit.quiet(loop.guard.report, "gradients-mishandled")
