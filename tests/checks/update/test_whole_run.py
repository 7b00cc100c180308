"""Settings that make a run diverge or stall, found before the run or from its outcome."""

import pytest
import torch
import transformers as hf

from tests import kit


def job(folder, net=None, rows=None, **args):
    return kit.trainer(folder, net, rows, args=args)


@kit.both_ways
@pytest.mark.parametrize(
    ("args", "key"),
    [
        ({"learning_rate": 2e4, "max_steps": 1}, "learning_rate"),
        ({"warmup_steps": 100, "max_steps": 16}, "warmup_steps"),
        ({"adam_epsilon": 1e8}, "adam_epsilon"),
        ({"weight_decay": 500.0}, "weight_decay"),
    ],
)
def test_an_implausible_value(tmp_path, mode, args, key):
    report = kit.judged(job(tmp_path, **args), mode)
    assert kit.only(report, "config-value-implausible").location == f"args.{key}"


@pytest.mark.parametrize(
    "args",
    [
        {"learning_rate": 1.0, "optim": "sgd"},
        {"warmup_steps": 100},
        {"warmup_steps": 100, "max_steps": 16, "lr_scheduler_type": "constant"},
    ],
)
def test_plausible_values(tmp_path, args):
    kit.quiet(kit.train(job(tmp_path, **args)), "config-value-implausible")


def test_float16_weights_under_adamw_are_named_before_the_damage_and_as_its_cause(tmp_path):
    built = job(tmp_path, kit.model().half(), optim="adamw_torch")
    callback = kit.guard(built)
    with pytest.raises(kit.TrainGuardError, match="Likely cause: 21 trainable weights are float16") as caught:
        built.train()
    assert "checkpoint" not in str(caught.value)
    assert kit.loud(callback.report) == ["config-value-implausible", "nonfinite-update"]


def test_bfloat16_weights_are_plausible(tmp_path):
    kit.quiet(kit.train(job(tmp_path, kit.model().bfloat16(), optim="adamw_torch")), "config-value-implausible")


ROWS = [{"input_ids": [*range(start, start + 8), kit.EOS]} for start in range(5, 53)]


def taught(folder):
    """A model that has learnt to count."""
    built = job(folder, kit.model(), ROWS, max_steps=120, learning_rate=2e-2, per_device_train_batch_size=16)
    built.train()
    return built.model


def test_a_learning_rate_that_diverges_from_the_start(tmp_path):
    net = taught(tmp_path)
    kit.quiet(kit.train(job(tmp_path, net, ROWS, max_steps=32)), "loss-diverged")
    report = kit.train(job(tmp_path, net, ROWS, max_steps=32, learning_rate=0.4, warmup_steps=4))
    assert "the learning rate of 0.4 is too high" in kit.only(report, "loss-diverged").message


def test_a_curriculum_is_a_note(tmp_path):
    report = kit.train(job(tmp_path, taught(tmp_path), kit.Stream(ROWS[:16] + kit.rows(128)), max_steps=32))
    assert (kit.loud(report), kit.only(report, "loss-diverged").severity) == ([], "note")


@pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])
@pytest.mark.parametrize(("steps", "severity"), [(24, "warning"), (6, "note")])
def test_a_learning_rate_too_low_to_learn(tmp_path, mode, steps, severity):
    report = kit.judged(job(tmp_path, max_steps=steps, learning_rate=3e-7), mode)
    finding = kit.only(report, "nothing-learned")
    assert (finding.severity, "3e-07" in finding.message) == (severity, True)


@kit.needs_transformers_5
@pytest.mark.parametrize("loaded", [True, False])
def test_a_classifier_at_chance_is_reported_if_it_came_from_from_pretrained(tmp_path, loaded):
    net = kit.classifier()
    if loaded:
        net.save_pretrained(tmp_path / "base")
        net = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    rows = [{"input_ids": [5, 6, 7], "labels": index % 3} for index in range(48)]
    built = kit.trainer(tmp_path / "run", net, rows, kit.labelled, args={"max_steps": 48})
    report = kit.train(built, select=["nothing-learned"])
    assert (kit.loud(report), report.checked) == (["nothing-learned"] * loaded, ["nothing-learned"])


@pytest.mark.quick
def test_a_run_that_moves_its_weights(tmp_path):
    kit.quiet(kit.train(job(tmp_path, max_steps=32, learning_rate=5e-5)), "nothing-learned")


@pytest.mark.parametrize("rate", [0.3, 1e-2])
def test_a_classifier_that_collapses(tmp_path, rate):
    args = {"max_steps": 60, "learning_rate": rate, "per_device_train_batch_size": 16}
    report = kit.train(kit.trainer(tmp_path, kit.classifier(), kit.topics(), kit.labelled, args=args))
    assert kit.loud(report) == ["no-better-than-baseline", "nothing-learned"] * (rate == 0.3)
    assert "nothing-learned" in report.checked


@pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])
@pytest.mark.parametrize(
    ("length", "warmup", "said"),
    [(16, 2, None), (10, 0, "past its end"), (32, 0, "counts batches"), (99, 20, "warm-up")],
)
def test_a_schedule_that_is_given_to_a_trainer(tmp_path, mode, length, warmup, said):
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters())
    given = optimizer, hf.get_scheduler("linear", optimizer, warmup, length)
    args = {"max_steps": 16, "gradient_accumulation_steps": 2}
    report = kit.judged(kit.trainer(tmp_path, net, args=args, optimizers=given), mode)
    if said is None:
        kit.quiet(report, "schedule-misfits-run")
    else:
        assert said in kit.only(report, "schedule-misfits-run").message


def test_activations_that_overflow_float16(tmp_path):
    net = kit.model().half().requires_grad_(False)
    net.model.embed_tokens.weight.fill_(6e4)
    net.model.layers[0].self_attn.o_proj.weight.fill_(6e4)
    net.lm_head.weight.requires_grad_()
    assert kit.stopped(job(tmp_path, net, optim="sgd")).fix == "Train in bf16 or float32"


def test_a_penalty_that_grows_by_design_is_a_note(tmp_path):
    class Annealing(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs) + self.state.global_step

    report = kit.train(kit.trainer(tmp_path, cls=Annealing, args={"max_steps": 32}))
    assert (kit.loud(report), kit.only(report, "loss-diverged").severity) == ([], "note")
