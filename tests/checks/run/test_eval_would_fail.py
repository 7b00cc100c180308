import itertools
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling, Trainer, TrainerCallback

import trainguard
from tests import kit

RULE = "eval-would-fail"


def build(folder, held=None, args=None, **kwargs):
    args = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 3} | (args or {})
    return kit.trainer(folder, args=args, eval_dataset=kit.rows(8, seed=1) if held is None else held, **kwargs)


@pytest.mark.parametrize(("ids", "rule"), [([5, 99, 2], "token-id-out-of-range"), (None, "batch-build-failed")])
def test_a_bad_row_stops_the_run_before_its_first_update(tmp_path, ids, rule):
    held = kit.rows(8, seed=1)
    held[6] = {"input_ids": ids}
    with pytest.raises((IndexError, TypeError, RuntimeError)):
        build(tmp_path, held).train()
    finding = kit.stopped(built := build(tmp_path, held))
    assert (finding.rule, finding.split, finding.rows, finding.evidence["rule"]) == (RULE, "eval", (6,), rule)
    assert built.state.global_step == 0
    assert kit.loud(trainguard.check(build(tmp_path, held))) == [rule]
    report = kit.train(build(tmp_path, held, {"eval_strategy": "no"}))
    assert kit.loud(report) == []
    assert {entry.rule: entry.reason for entry in report.not_applicable}[RULE] == "no evaluation is scheduled"


@pytest.mark.quick
def test_a_bad_row_and_its_repair(tmp_path):
    held = kit.rows(8, seed=1)
    kit.quiet(kit.train(build(tmp_path, held), select=[RULE]), RULE)
    held[6] = {"input_ids": [5, 99, 2]}
    assert kit.stopped(build(tmp_path, held), select=[RULE, "token-id-out-of-range"]).rule == RULE


def test_compute_metrics_is_not_tried_after_a_failed_batch(tmp_path):
    held = [*kit.rows(7, seed=1), {"input_ids": None}]
    built = build(tmp_path, held, {"eval_steps": 10**6}, compute_metrics=lambda given: {})
    callback = kit.guard(built, select=[RULE, "batch-build-failed"])
    with pytest.raises(trainguard.TrainGuardError):
        built.train()
    assert RULE not in [entry.rule for entry in callback.report.skipped]


def test_a_loss_that_ignores_return_outputs(tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    with pytest.raises(TypeError, match="0-d"):
        build(tmp_path, cls=Own).train()
    assert "return_outputs" in kit.warned(build(tmp_path, cls=Own), RULE).fix
    assert kit.loud(trainguard.check(build(tmp_path, cls=Own))) == [RULE]


def test_a_model_that_fails_only_in_evaluation_mode(tmp_path):
    class Net(kit.PlainLM):
        def forward(self, input_ids, attention_mask=None, labels=None):
            return super().forward(input_ids, attention_mask, labels) if self.training else self.decode(input_ids)

    finding = kit.warned(build(tmp_path, net=Net()), RULE)
    assert finding.location.endswith(kit.line_of(Net.forward, "decode"))


def unlabelled(features):
    return kit.collate(features) if len(features) == 4 else kit.padded(features)


@pytest.mark.parametrize(
    ("metric", "options", "words"),
    [
        ("accuracy", {}, "no compute_metrics"),
        ("loss", {"held": {"a": kit.rows(4, seed=1)}}, "own prefix"),
        ("loss", {"held": kit.rows(3, seed=1), "collator": unlabelled}, "labels"),
    ],
)
def test_a_metric_that_cannot_exist(tmp_path, metric, options, words):
    def made():
        return build(tmp_path, args={"metric_for_best_model": metric}, **options)

    with pytest.raises(KeyError, match="metric_for_best_model"):
        made().train()
    assert words in kit.stopped(made()).message
    assert words in kit.only(trainguard.check(made()), RULE).message


class Adds(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_accuracy"] = 1.0


@pytest.mark.parametrize(
    ("metric", "options"),
    [("eval_loss", {}), ("a_loss", {"held": {"a": kit.rows(4, seed=1)}}), ("accuracy", {"callbacks": [Adds()]})],
)
def test_a_metric_that_may_exist(tmp_path, metric, options):
    report = kit.train(build(tmp_path, args={"metric_for_best_model": metric}, **options))
    assert kit.loud(report) == []
    assert RULE in ([entry.rule for entry in report.skipped] if "callbacks" in options else report.checked)


def test_compute_metrics_is_not_called_by_the_dry_run(tmp_path):
    def calls(run):
        seen = []
        args = {"metric_for_best_model": "accuracy"}
        run(build(tmp_path, args=args, compute_metrics=lambda _: seen.append(1) or {"accuracy": 1.0}))
        return seen

    assert calls(kit.train) == calls(Trainer.train) != []


def shifting(draw):
    return lambda features: kit.collate([{"input_ids": [5 + draw() % 50, *row["input_ids"]]} for row in features])


def counter():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count

    return draw


@pytest.mark.parametrize(
    "source",
    [
        counter,
        lambda: lambda: random.randrange(50),
        lambda: lambda rng=random.Random(0): rng.randrange(50),  # noqa: B008
        lambda: lambda rng=np.random.default_rng(0): int(rng.integers(50)),  # noqa: B008
        lambda: lambda count=torch.zeros(()): int(count.add_(1)),  # noqa: B008
        lambda: lambda numbers=itertools.count(): next(numbers),  # noqa: B008
        lambda: itertools.count().__next__,
    ],
)
def test_a_collator_with_state_is_left_as_it_was(tmp_path, source):
    kit.assert_unchanged(lambda: build(tmp_path, collator=shifting(source())))


def test_a_seeded_masking_collator_is_left_as_it_was(tmp_path):
    def made():
        collator = DataCollatorForLanguageModeling(kit.tokenizer(), mlm_probability=0.5, seed=3)
        return build(tmp_path, net=kit.model("bert", AutoModelForMaskedLM), collator=collator)

    assert RULE not in [entry.rule for entry in kit.assert_unchanged(made).skipped]


def test_a_stream_is_not_read(tmp_path):
    report = kit.assert_unchanged(lambda: build(tmp_path, kit.Stream(iter(kit.rows(8, seed=1))), {"max_steps": 2}))
    assert RULE in [entry.rule for entry in report.skipped]
