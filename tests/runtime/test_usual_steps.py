"""A run has the same outcome and report whether or not its usual steps bypass the guard's bookkeeping."""

import gc
import weakref
from math import nan

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from trainguard.runtime.monitor_set import MonitorSet
from trainguard.runtime.usual_steps import UsualSteps

STEPS, AT = 84, 70
"""Steps 66 to 79 are usual ones."""


def build(folder, collator=kit.collate, data=None, **args):
    net = kit.model(num_hidden_layers=1, attention_dropout=0.1)
    data = data or kit.rows(2 * STEPS)
    args = {"max_steps": STEPS, "per_device_train_batch_size": 2, "logging_steps": 7} | args
    built = kit.trainer(folder, net, data, collator, eval_dataset=kit.rows(4, seed=1), args=args)
    built._get_train_sampler = lambda *_: range(len(data))
    return built


def is_due(built):
    return built.state.global_step + 1 == AT and built.model.training


def on_event(built, event, action):
    def handle(self, args, state, control, **kwargs):
        if is_due(built):
            action()

    built.add_callback(type("Act", (hf.TrainerCallback,), {event: handle})())
    return built


def on_output(built, change):
    def hook(module, args, output):
        return change(output) if is_due(built) else None

    built.model.model.layers[0].mlp.register_forward_hook(hook)
    return built


def on_gradient(built, change):
    built.model.lm_head.weight.register_hook(lambda gradient: change(gradient) if is_due(built) else None)
    return built


def on_batch(folder, change):
    data = kit.rows(2 * STEPS)

    def collator(rows):
        batch = kit.collate(rows)
        if rows[0]["input_ids"] is data[2 * (AT - 1)]["input_ids"]:
            change(batch, rows)
        return batch

    return build(folder, collator, data)


def fail(kind):
    def raises(*_):
        raise kind("on purpose")

    return raises


def rate_runs_out(folder):
    built = build(folder, max_steps=2 * AT + 4)
    built.optimizer = torch.optim.AdamW(built.model.parameters(), lr=1e-3)
    built.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(built.optimizer, lambda step: float(step < AT - 1))
    return built


def evaluates_inside_a_step(folder):
    built = build(folder)
    return on_event(built, "on_step_begin", built.evaluate)


def gets_a_repairing_callback(folder):
    built = on_gradient(build(folder), lambda gradient: gradient * nan)
    return on_event(built, "on_step_begin", lambda: on_event(built, "on_pre_optimizer_step", built.model.zero_grad))


def evaluates_before_the_update(folder):
    built = build(folder)
    return on_event(built, "on_pre_optimizer_step", built.evaluate)


def clips_in_the_backward_pass(folder):
    built = build(folder)

    def clip(_):
        torch.nn.utils.clip_grad_norm_(built.model.model.norm.parameters(), 1e3)

    built.model.model.embed_tokens.weight.register_hook(clip)
    return built


CASES = {
    "healthy": (build, None),
    "evaluates and saves": (
        lambda folder: build(folder, eval_strategy="steps", eval_steps=AT, save_strategy="steps", save_steps=AT + 3),
        None,
    ),
    "an epoch ends": (lambda folder: build(folder, data=kit.rows(2 * AT - 1)), None),
    "evaluates inside a step": (evaluates_inside_a_step, None),
    "evaluates before the update": (evaluates_before_the_update, None),
    "clips in the backward pass": (clips_in_the_backward_pass, None),
    "gets a repairing callback": (gets_a_repairing_callback, None),
    "bad token": (lambda f: on_batch(f, lambda batch, _: batch["input_ids"].fill_(999)), "token-id-out-of-range"),
    "bad label": (lambda f: on_batch(f, lambda batch, _: batch["labels"].fill_(999)), "label-out-of-range"),
    "writes to a row": (lambda f: on_batch(f, lambda _, rows: rows[0]["input_ids"].pop()), "collator-mutates-data"),
    "collator fails": (lambda f: on_batch(f, fail(KeyError)), "batch-build-failed"),
    "NaN loss": (lambda f: on_output(build(f), lambda output: output * nan), "nonfinite-update"),
    "NaN gradient": (lambda f: on_gradient(build(f), lambda gradient: gradient * nan), "nonfinite-update"),
    "illegal view": (lambda f: on_output(build(f), lambda output: output.mT.view(-1)), "noncontiguous-view"),
    "forward fails": (lambda f: on_output(build(f), fail(ValueError)), None),
    "backward fails": (lambda f: on_gradient(build(f), fail(ValueError)), None),
    "out of memory": (lambda f: on_output(build(f), fail(torch.OutOfMemoryError)), "memory-would-not-fit"),
    "interrupted": (lambda f: on_event(build(f), "on_step_begin", fail(KeyboardInterrupt)), None),
    "the rate runs out": (rate_runs_out, "learning-rate-zero"),
}


def run(built):
    guard, raised = trainguard.attach(built), None
    try:
        built.train()
    except (Exception, KeyboardInterrupt) as error:
        raised = repr(type(error).__mro__)
    report = guard.report
    findings = [(each.rule, each.severity, each.message, each.step, each.rows, each.count) for each in report.findings]
    curves = [repr(point) for curve in (report._data.losses, report._data.rates) for point in curve.points]
    ending = raised, built.state.global_step, report.verdict, report.coverage, report.skipped
    return findings, curves, ending, repr(kit.outcome(built))


@pytest.fixture
def taken(monkeypatch):
    """The steps that began as usual ones."""
    steps, takes = [], UsualSteps.takes

    def noting(self, collated, number):
        steps.extend([number] * (is_taken := takes(self, collated, number)))
        return is_taken

    monkeypatch.setattr(UsualSteps, "takes", noting)
    monkeypatch.setattr("trainguard.runtime.usual_steps.monotonic", float)  # No save of the report is ever due.
    return steps


@pytest.mark.parametrize("name", CASES)
def test_the_guard_alone_gives_the_same(name, tmp_path, monkeypatch, taken):
    make, rule = CASES[name]
    quick = run(make(tmp_path))
    assert AT - 1 in taken
    assert rule is None or rule in [finding[0] for finding in quick[0]]
    taken.clear()
    monkeypatch.setattr(MonitorSet, "allow_usual_steps", lambda self: None)
    assert run(make(tmp_path)) == quick
    assert not taken


def test_the_sampled_batches_are_left_to_the_guard_and_the_model_is_freed(tmp_path, taken):
    built = build(tmp_path)
    assert kit.loud(kit.train(built)) == []
    assert taken == [*range(66, 80), *range(81, STEPS + 1)]
    model = weakref.ref(built.model)
    del built
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("args", [{"gradient_accumulation_steps": 2}, {"max_grad_norm": 0.0}])
def test_steps_with_several_batches_or_without_clipping_are_left_to_the_guard(args, tmp_path, taken):
    report = kit.train(build(tmp_path, **args))
    assert (taken, kit.loud(report), len(report._data.losses.points)) == ([], [], STEPS)
