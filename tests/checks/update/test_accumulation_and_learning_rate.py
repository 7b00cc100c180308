import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainerCallback, get_linear_schedule_with_warmup

import trainguard
from tests import kit

SCALED, ZERO = "loss-scaled-by-accumulation", "learning-rate-zero"
ACCUMULATE = {"gradient_accumulation_steps": 4, "max_steps": 2}
both = pytest.mark.parametrize("run", [kit.train, trainguard.check], ids=["live", "check"])
quick_when_live = pytest.mark.parametrize(
    "run", [pytest.param(kit.train, marks=pytest.mark.quick), trainguard.check], ids=["live", "check"]
)


class Ignores(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class Passes(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


class Divides(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / 4


def summed(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")


def averaged(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])


def test_the_gradients_really_are_too_large(tmp_path):
    data = kit.rows(shortest=12)  # Equal lengths, so that both losses weigh the tokens alike.
    wrong, right = (kit.trainer(tmp_path, data=data, cls=cls, args=ACCUMULATE) for cls in (Ignores, Passes))
    wrong.train()
    right.train()
    assert wrong.state.log_history[0]["grad_norm"] == pytest.approx(4 * right.state.log_history[0]["grad_norm"], 0.1)


@both
def test_a_loss_that_ignores_the_count(tmp_path, run):
    finding = kit.only(run(kit.trainer(tmp_path, cls=Ignores, args=ACCUMULATE)), SCALED)
    assert "4 times too large" in finding.message
    assert finding.location.endswith(kit.line_of(Ignores.compute_loss, "def "))
    assert kit.loud(run(kit.trainer(tmp_path, args=ACCUMULATE, compute_loss_func=averaged))) == [SCALED]

    fixed = kit.trainer(tmp_path, cls=Ignores, args=ACCUMULATE)
    exec(finding.fix.partition("or set ")[2], {"trainer": fixed})
    report = run(fixed)
    assert (kit.loud(report), SCALED in [entry.rule for entry in report.not_applicable]) == ([], True)


@both
@pytest.mark.parametrize(
    "parts",
    [
        {"cls": Passes},
        {"cls": Divides},
        {"cls": Ignores, "args": {}},
        {"compute_loss_func": summed},
        {"compute_loss_func": lambda *args, num_items_in_batch: summed(*args, None) / int(num_items_in_batch)},
    ],
    ids=["passes the count", "divides", "no accumulation", "a sum", "reads the count"],
)
def test_losses_that_are_right(tmp_path, run, parts):
    report = run(kit.trainer(tmp_path, **{"args": ACCUMULATE} | parts))
    assert kit.loud(report) == []
    assert SCALED in ([entry.rule for entry in report.not_applicable] if "args" in parts else report.checked)


@pytest.mark.quick
@pytest.mark.parametrize("cls", [Ignores, Passes])
def test_the_count_is_traced_with_only_this_rule(tmp_path, cls):
    report = kit.train(kit.trainer(tmp_path, cls=cls, args=ACCUMULATE), select=[SCALED])
    assert (kit.loud(report), report.checked) == ([SCALED] * (cls is Ignores), [SCALED])


def test_tracing_the_loss_changes_nothing(tmp_path):
    report = kit.assert_unchanged(lambda: kit.trainer(tmp_path, cls=Passes, args=ACCUMULATE))
    kit.quiet(report, SCALED)


def scheduled(folder, schedule):
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    return kit.trainer(folder, net, args={"max_steps": 10}, optimizers=(optimizer, schedule(optimizer)))


def test_a_zero_learning_rate(tmp_path):
    plain = kit.trainer(tmp_path, args={"learning_rate": 0.0})
    assert kit.only(trainguard.check(plain), ZERO).severity == "error"
    before = kit.outcome(plain)[0]
    plain.train()
    assert kit.outcome(plain)[0] == before
    finding = kit.stopped(kit.trainer(tmp_path, args={"learning_rate": 0.0}))
    assert (finding.rule, finding.step) == (ZERO, 1)


def test_a_zero_learning_rate_is_a_warning_if_custom_code_may_set_it(tmp_path):
    class SetsRate(TrainerCallback):
        def on_log(self, args, state, control, optimizer, **kwargs):
            optimizer.param_groups[0]["lr"] = 1e-3

    kit.quiet(kit.train(kit.trainer(tmp_path, args={"learning_rate": 0.0}, callbacks=[SetsRate()])), ZERO)
    for steps in (2, 4):
        built = kit.trainer(tmp_path, kit.PlainLM(), args={"learning_rate": 0.0, "max_steps": steps})
        assert kit.only(kit.train(built), ZERO).severity == "warning"


@quick_when_live
def test_a_schedule_shorter_than_the_run(tmp_path, run):
    built = scheduled(tmp_path, lambda opt: get_linear_schedule_with_warmup(opt, 0, 3))
    finding = kit.only(run(built), ZERO)
    assert (finding.severity, finding.count) == ("warning", 1)
    assert "70% of the run: it reaches zero by step 4 of 10" in finding.message
    kit.quiet(run(scheduled(tmp_path, lambda opt: get_linear_schedule_with_warmup(opt, 2, 9))), ZERO)


@both
def test_a_single_step_of_warm_up(tmp_path, run):
    kit.quiet(run(kit.trainer(tmp_path, args={"max_steps": 1, "warmup_steps": 5})), ZERO)


def test_a_custom_schedule_is_judged_as_it_runs(tmp_path):
    built = scheduled(tmp_path, lambda opt: torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step < 2))
    assert ZERO in [entry.rule for entry in trainguard.check(built).skipped]
    assert kit.only(kit.train(built), ZERO).step == 8
