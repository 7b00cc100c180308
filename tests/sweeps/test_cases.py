import os
import random

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer

from sweeps.cases import command, measures
from sweeps.cases.measures import Measure
from sweeps.cases.outcome import Outcome, attempt, verify_by_command, verify_in_python
from sweeps.cases.run import OUTPUT, Run
from sweeps.checkpoints import recipe, sentences
from sweeps.checkpoints import scoring as checkpoints
from sweeps.hard_to_judge import scoring as hard_to_judge

LEARNED = Measure("accuracy", 0.9, 0.5, 0.4, 0.01)
CHANCE = Measure("accuracy", 0.52, 0.5, 0.02, 0.01)


def outcome(measure=LEARNED, rule=None, severity="warning", verdict="pass", **more):
    findings = [{"rule": rule, "severity": severity, "message": "Text"}] if rule else []
    return Outcome(measure, [("verify", {"verdict": verdict, "checked": [], "findings": findings, **more})])


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (outcome(), "quiet"),
        (outcome(None, "no-better-than-baseline", "note"), "quiet"),
        (outcome(rule="loss-spike"), "false alarm"),
        (outcome(verdict="incomplete"), "false alarm"),
        (outcome(CHANCE), "invalid"),
        (Outcome(LEARNED), "valid"),
        (Outcome(crash="ValueError"), "crashed"),
    ],
)
def test_a_healthy_run_must_learn_and_draw_no_alarm(found, status):
    assert hard_to_judge.status(found) == status


@pytest.mark.parametrize(
    ("found", "shuffled", "status"),
    [
        (outcome(results={"metric": "loss", "trained": 0.1, "base": 2.0}), False, "quiet"),
        (outcome(results={"metric": "accuracy", "trained": 0.9, "base": None, "baseline": 0.5}), False, "quiet"),
        (outcome(results={"metric": "loss", "trained": 2.0, "base": 0.1, "baseline": 3.0}), False, "no gain shown"),
        (outcome(), False, "no gain shown"),
        (outcome(rule="inputs-ignored"), False, "false alarm"),
        (outcome(CHANCE, "inputs-ignored"), True, "named"),
        (outcome(CHANCE, "inputs-ignored", "note"), True, "not named"),
        (outcome(CHANCE, "loss-spike"), True, "not named"),
    ],
)
def test_a_checkpoint_must_show_its_gain_or_be_named_by_a_rule_about_results(found, shuffled, status):
    assert checkpoints.status(found, shuffled) == status
    assert status in checkpoints.describe("name", found, shuffled)


def test_a_constant_predictor_has_not_learned():
    labels = (torch.arange(400) % 20 == 0).long()
    right, constant = (torch.nn.functional.one_hot(classes, 2).float() for classes in (labels, 0 * labels))
    for measure in (measures.accuracy, measures.balanced_accuracy, measures.log_loss):
        assert measure(9 * right, labels).learned
        assert not measure(3 * constant, labels).learned


def test_shuffled_tags_still_fit_their_rows():
    rows = Run(0, guarded=False).rows(sentences.event, 200)
    shuffled = recipe.shuffle_targets(rows, random.Random(0))
    assert sorted(row["target"] for row in shuffled) == sorted(row["target"] for row in rows)
    assert all(len(row["target"]) == len(row["text"].split()) for row in shuffled)
    assert sum(a == b for a, b in zip(rows, shuffled, strict=True)) < 50


def test_a_process_that_dies_is_a_crash():
    [(_, found)] = command.outcomes([command.Job("dies", lambda run: os._exit(1), Run(0, False))], 2, None)
    assert found.crash == "The process died"


def model_and_rows():
    config = BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    rows = [{"input_ids": torch.tensor([1, row + 2, 3]), "labels": torch.tensor(row % 2)} for row in range(16)]
    return BertForSequenceClassification(config), rows


def with_trainer(run):
    model, rows = model_and_rows()
    run.train(Trainer(model, run.arguments(max_steps=2), train_dataset=rows))


def with_loop(run):
    model, rows = model_and_rows()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in run.watcher(None, model, optimizer, None)(torch.utils.data.DataLoader(rows, 8)):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(OUTPUT)


@pytest.mark.parametrize(
    ("case", "verify"),
    [
        (with_trainer, verify_in_python),
        (with_loop, verify_in_python),
        pytest.param(with_trainer, verify_by_command, marks=pytest.mark.slow),
    ],
)
def test_the_reports_of_the_run_and_of_verify_are_both_read(case, verify):
    found = attempt(case, Run(0, guarded=True), verify=verify)
    assert found.crash is None
    assert [(source, report["verdict"]) for source, report in found.reports] == [("run", "pass"), ("verify", "pass")]
