from math import log

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from tests import kit
from trainguard.compat.transformers_.loading import MARKS_LOADED

CHANCE = "first-loss-at-chance"


def counting(direction):
    return [{"input_ids": [5 + (start + direction * i) % 59 for i in range(12)]} for start in range(59)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A model that has learned to count upwards."""
    folder = tmp_path_factory.mktemp("counter")
    built = kit.trainer(folder, data=counting(1), args={"max_steps": 80, "learning_rate": 2e-2})
    built.train()
    built.model.save_pretrained(folder)
    return folder


@pytest.mark.skipif(not MARKS_LOADED, reason="transformers 4.57 does not record which weights it loaded")
def test_a_pretrained_model_given_another_vocabulary(tmp_path, checkpoint):
    wrong = kit.trainer(tmp_path, AutoModelForCausalLM.from_pretrained(checkpoint), counting(17))
    finding = kit.only(kit.train(wrong), CHANCE)
    assert finding.evidence["losses"][0] == pytest.approx(wrong.state.log_history[0]["loss"], abs=1e-3)
    assert finding.evidence["losses"][0] > log(kit.VOCAB)

    args = {"gradient_accumulation_steps": 8}
    right = kit.trainer(tmp_path, AutoModelForCausalLM.from_pretrained(checkpoint), counting(1), args=args)
    kit.quiet(kit.train(right), CHANCE)


def passed_on(model, inputs, count):
    return model(**inputs, num_items_in_batch=count).loss


def scaled_up(model, inputs, count):
    loss = model(**inputs).loss
    loss *= 100 * inputs["labels"].numel() / count
    return loss


def towards_noise(model, inputs, count):
    noise = torch.randint_like(inputs["labels"], 5, kit.VOCAB)
    return model(**inputs | {"labels": noise}, num_items_in_batch=count).loss


def with_custom_loss(folder, checkpoint, loss, direction):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs, num_items_in_batch)

    net, args = AutoModelForCausalLM.from_pretrained(checkpoint), {"gradient_accumulation_steps": 2, "max_steps": 2}
    return kit.trainer(folder, net, counting(direction), cls=Custom, args=args)


@pytest.mark.skipif(not MARKS_LOADED, reason="transformers 4.57 does not record which weights it loaded")
def test_the_loss_that_the_model_returns_is_judged_under_custom_loss_code(tmp_path, checkpoint):
    plain = with_custom_loss(tmp_path, checkpoint, passed_on, 17)
    plain.train()
    for loss in (passed_on, scaled_up):
        finding = kit.only(kit.train(with_custom_loss(tmp_path, checkpoint, loss, 17)), CHANCE)
        assert finding.evidence["losses"][0] == pytest.approx(plain.state.log_history[0]["loss"], abs=1e-3)
    kit.quiet(kit.assert_unchanged(lambda: with_custom_loss(tmp_path, checkpoint, scaled_up, 1)), CHANCE)
    unlearning = kit.train(with_custom_loss(tmp_path, checkpoint, towards_noise, 1))
    assert CHANCE in {entry.rule for entry in unlearning.skipped} - set(kit.loud(unlearning))


def test_quiet_for_a_new_head_and_for_saved_random_weights(tmp_path, checkpoint):
    net = AutoModelForCausalLM.from_pretrained(checkpoint)
    net.lm_head = torch.nn.Linear(16, kit.VOCAB, bias=False)
    kit.model().save_pretrained(tmp_path / "random")
    untrained = AutoModelForCausalLM.from_pretrained(tmp_path / "random")
    for built in kit.trainer(tmp_path, net, counting(17)), kit.trainer(tmp_path, untrained):
        report = kit.train(built)
        assert kit.loud(report) == []
        assert CHANCE in {entry.rule for entry in (report.not_applicable if MARKS_LOADED else report.skipped)}


def test_a_run_that_diverges(tmp_path, checkpoint):
    class Jolt(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **kwargs):
            for group in optimizer.param_groups if state.global_step == 39 else ():
                group["lr"] = 3.0

    net = AutoModelForCausalLM.from_pretrained(checkpoint)
    built = kit.trainer(tmp_path, net, counting(1), args={"max_steps": 52}, callbacks=[Jolt()])
    finding = kit.only(kit.train(built), "loss-spike")
    assert (finding.evidence["onset"], finding.step) == (41, 50)
    assert len(finding.rows) == 8
    assert built.state.log_history[51]["loss"] > 2 * built.state.log_history[0]["loss"]


def test_a_run_that_does_not_diverge(tmp_path, checkpoint):
    built = kit.trainer(tmp_path, AutoModelForCausalLM.from_pretrained(checkpoint), counting(1), args={"max_steps": 48})
    kit.quiet(kit.train(built, select=["loss-spike"]), "loss-spike")
