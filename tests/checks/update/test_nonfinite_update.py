import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import Trainer, TrainerCallback

from tests import kit
from trainguard.core.report_data import History

RULE = "nonfinite-update"
BROKEN = "model.layers.0.mlp.up_proj.weight"


def with_bad_gradient(folder, steps, value=torch.nan, **args):
    built = kit.trainer(folder, args={"logging_steps": 100, **args})
    parameter = built.model.get_parameter(BROKEN)
    parameter.register_hook(lambda grad: grad + value if built.state.global_step + 1 in steps else grad)
    return built


def finite(built):
    return all(parameter.isfinite().all() for parameter in built.model.parameters())


@pytest.mark.parametrize("clip", [1.0, 0.0])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_it_stops_before_the_weights_or_the_state_change(tmp_path, clip, value):
    args = {"max_grad_norm": clip, "lr_scheduler_type": "constant"}
    plain = with_bad_gradient(tmp_path, [3], value, **args)
    plain.train()
    assert not finite(plain)
    healthy = with_bad_gradient(tmp_path, [], max_steps=2, **args)
    healthy.train()

    built = with_bad_gradient(tmp_path, [3], value, **args)
    finding = kit.stopped(built)
    assert (finding.rule, finding.step, finding.location, len(finding.rows)) == (RULE, 3, BROKEN, 4)
    assert kit.outcome(built)[0] == kit.outcome(healthy)[0]
    torch.testing.assert_close(built.optimizer.state_dict()["state"], healthy.optimizer.state_dict()["state"])


@pytest.mark.quick
def test_it_needs_no_norm_from_the_trainer(tmp_path):
    built = with_bad_gradient(tmp_path, [2], max_grad_norm=0.0)
    built._get_grad_norm = lambda model, grad_norm=None: grad_norm
    assert kit.stopped(built).location == BROKEN
    assert finite(built)


def test_it_names_the_module_and_the_row_of_a_forward_fault(tmp_path):
    data = kit.rows(shortest=8, longest=8)
    data[9]["input_ids"][2] = kit.MASK
    net = kit.model()
    seen = {}
    net.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(ids=args[0]))
    net.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out / (seen["ids"] != kit.MASK)[..., None])
    finding = kit.stopped(kit.trainer(tmp_path, net, data, args={"gradient_accumulation_steps": 2}))
    assert (finding.rule, finding.location, finding.rows) == (RULE, "model.layers.1.mlp", (9,))


def test_a_nonfinite_loss_with_finite_gradients_is_a_warning(tmp_path):
    class Offset(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs) + torch.inf

    finding = kit.only(kit.train(kit.trainer(tmp_path, cls=Offset)), RULE)
    assert (finding.severity, finding.count) == ("warning", 4)


@pytest.mark.quick
def test_quiet_for_a_batch_with_no_target(tmp_path):
    data = kit.rows(4)

    def collate(features):
        batch = kit.collate(features)
        if features[0]["input_ids"] == data[2]["input_ids"]:
            batch["labels"].fill_(-100)
        return batch

    args = {"per_device_train_batch_size": 1, "logging_nan_inf_filter": False}
    built = kit.trainer(tmp_path, data=data, collator=collate, args=args)
    kit.quiet(kit.train(built), RULE)
    assert any(str(entry.get("loss")) == "nan" for entry in built.state.log_history)


@pytest.mark.parametrize(("steps", "expected"), [([2, 3], []), (range(2, 30), [RULE])])
def test_a_scaler_may_skip_steps_but_not_for_ever(tmp_path, steps, expected):
    built = with_bad_gradient(tmp_path, steps, torch.inf, max_steps=22, optim="adamw_torch")
    built.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    report = kit.train(built)
    assert (kit.loud(report), RULE in report.checked) == (expected, True)
    assert finite(built)


class Reads(TorchFunctionMode, TrainerCallback):
    """Counts, for each step, the guard's calls that would wait for a device."""

    NAMES = ("item", "tolist", "cpu", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "equal")

    def __init__(self):
        super().__init__()
        self.counts = []

    def on_step_begin(self, *args, **kwargs):
        self.counts.append(0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.counts and getattr(func, "__name__", "") in self.NAMES:
            ours = sys._getframe(1).f_globals["__name__"].startswith("trainguard.")
            self.counts[-1] += ours and args[0].is_floating_point()  # The batch's integers are in CPU memory.
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("args", [{}, {"max_grad_norm": 0.0, "gradient_accumulation_steps": 2}])
def test_one_read_from_the_device_a_step(tmp_path, args):
    reads = Reads()
    built = kit.trainer(tmp_path, data=kit.rows(shortest=8, longest=8), args={"max_steps": 20, **args})
    built.add_callback(reads)
    with reads:
        kit.train(built)
    assert reads.counts[1:-1] == [1] * 18  # The first step is traced, and the end of the run follows the last.


def test_the_history_is_bounded_and_evenly_spaced():
    history = History()
    for step in range(1, 5001):
        history.extend([(step, 1.0, None)])
    assert len(history.points) <= History.CAPACITY
    assert [point[0] for point in history.points] == [*range(1, 5001, 8), 5000]


def test_an_optimizer_that_trainer_offers_is_stopped_before_its_update(tmp_path):
    package = {"__name__": "schedulefree.sgd", "SGD": torch.optim.SGD}
    exec("class Offered(SGD):\n    def step(self, closure=None): return super().step(closure)", package)
    built = with_bad_gradient(tmp_path, [2])
    built.optimizer = package["Offered"](built.model.parameters())
    assert kit.stopped(built).location == BROKEN
    assert finite(built)


class Repairs(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0.0, 0.0, 0.0)


@pytest.mark.parametrize("late", [False, True])
def test_a_callback_after_the_guard_may_repair_the_gradients(tmp_path, late):
    built = with_bad_gradient(tmp_path, [3])
    guard = kit.guard(built)
    built.add_callback(kit.AfterFirstStep(lambda: built.add_callback(Repairs)) if late else Repairs)
    built.train()
    assert finite(built)
    kit.quiet(guard.report, RULE)
    assert [step for step, _, norm in guard.report._data.losses.points if norm != norm] == [3]


def test_the_update_is_still_judged_after_the_callbacks_have_changed(tmp_path):
    built = with_bad_gradient(tmp_path, [3])
    built.add_callback(kit.AfterFirstStep(lambda: built.pop_callback(kit.AfterFirstStep)))
    assert (kit.stopped(built).location, finite(built)) == (BROKEN, True)


@pytest.mark.parametrize("clipper", ["a hook", "the training step"])
def test_the_norm_of_an_earlier_clipping_call_is_not_used(tmp_path, clipper):
    class ClipsThenBreaks(Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            if self.state.global_step == 2:
                self.model.get_parameter(BROKEN).grad.fill_(torch.nan)
            return loss

    if clipper == "a hook":
        built = with_bad_gradient(tmp_path, [3])
        head = built.model.lm_head.weight
        head.register_post_accumulate_grad_hook(lambda _: (torch.nn.utils.clip_grad_norm_([head], 1.0), None)[1])
    else:
        built = kit.trainer(tmp_path, cls=ClipsThenBreaks)
    finding = kit.stopped(built)
    assert (finding.step, finding.location, finite(built)) == (3, BROKEN, True)
