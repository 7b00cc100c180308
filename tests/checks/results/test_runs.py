"""What the rules make of real runs."""

import pytest
import transformers as hf

from tests import kit
from tests.checks.results import runs
from tests.checks.results.runs import BASELINE, latest
from trainguard import TrainGuardCallback

WORSE, METRIC = "worse-than-before", "metric-disagrees"
slow = pytest.mark.slow


def accuracy(axis):
    return lambda seen: {"accuracy": float((seen.predictions.argmax(axis) == seen.label_ids).mean())}


def selecting(folder, metric):
    args = {"eval_steps": 4, "save_steps": 4, "save_strategy": "steps", "max_steps": 20, "save_only_model": True}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
    return runs.trainer(folder, compute_metrics=metric, args=args | {"learning_rate": 4e-3})


@pytest.mark.quick
def test_a_broken_metric_keeps_the_worst_checkpoint(tmp_path):
    report = kit.train(selecting(tmp_path, lambda seen: {"accuracy": 0.0}))
    assert {WORSE, METRIC} <= set(kit.loud(report))
    assert "checkpoint-" in kit.only(report, WORSE).fix
    assert report._data.results.kept_step == 4


@pytest.mark.quick
def test_a_sound_metric_is_quiet(tmp_path):
    kit.quiet(report := kit.train(selecting(tmp_path, accuracy(-1))), WORSE)
    kit.quiet(report, METRIC)
    assert latest(report).metrics == {"accuracy": pytest.approx(latest(report).score.value)}


class Ruin(hf.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step >= 33:
            model.classifier.weight.data.zero_()


@slow
@pytest.mark.parametrize("evaluates", [False, True])
def test_a_collapse_is_told_before_the_end(tmp_path, evaluates):
    steps = []

    class Told(TrainGuardCallback):
        def on_finding(self, finding):
            steps.append((finding.rule, built.state.global_step))

    args = {"max_steps": 160, "lr_scheduler_type": "constant"}
    built = runs.trainer(tmp_path, evaluates=evaluates, args=args, callbacks=[Ruin(), Told()])
    built.train()
    assert dict(reversed(steps))[BASELINE] <= 48


@slow
def test_constant_targets_are_named(tmp_path):
    built = runs.trainer(tmp_path, "multi-label", change=lambda rows: [row | {"labels": [1.0] * 3} for row in rows])
    assert "same target" in kit.only(kit.train(built), BASELINE).message


@slow
@pytest.mark.parametrize("fault", ["constant", "masked"])
def test_inputs_that_say_nothing_are_seen(tmp_path, fault):
    def collator(rows):
        batch = runs.collate([row | {"input_ids": [7, 8, 9, 10]} for row in rows] if fault == "constant" else rows)
        if fault == "masked":
            batch["input_ids"][:, 0], batch["attention_mask"][:, 1:] = kit.BOS, 0
        return batch

    report = kit.train(runs.trainer(tmp_path, collator=collator))
    assert (latest(report).inputs, latest(report, "train").inputs) == (fault, fault)
    assert kit.loud(report)


def test_evaluations_outside_train_count_and_predictions_do_not(tmp_path):
    held_out = kit.topics(384, seed=1)
    built = runs.trainer(tmp_path, evaluates=False, eval_dataset=held_out)
    guard = kit.guard(built)
    built.evaluate()
    built.train()
    built.evaluate()
    built.predict([row | {"labels": 0} for row in held_out])
    kit.quiet(guard.report, WORSE)
    before, after = guard.report._data.results.splits["eval"]
    assert (before.step, after.step) == (0, 32) and before.score.value < 0.6 < after.score.value
    built.evaluate(kit.topics(96, seed=2))
    assert guard.report._data.results.held_out == ["eval", "eval_2"]


def test_only_the_results_are_selected(tmp_path):
    built = runs.trainer(tmp_path, "language modeling", evaluates=False, args={"max_steps": 4})
    assert latest(kit.train(built, select=["results"]), "train").step == 4
