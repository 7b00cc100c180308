"""linear-shape-mismatch and declared-shape-mismatch, in real runs."""

import contextlib
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import trainguard
from tests import kit
from trainguard import layout

LINEAR, DECLARED = "linear-shape-mismatch", "declared-shape-mismatch"
calls = []


class Net(nn.Module):
    def __init__(self, compute):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.bias = nn.Parameter(torch.randn(2, 4, 3)), nn.Parameter(torch.randn(2, 4))
        self.compute = compute

    def forward(self, x):
        return {"loss": self.compute(x, self.weight, self.bias).square().mean()}


def build(folder, compute):
    data = [{"x": torch.full((3,), float(i))} for i in range(8)]
    return kit.trainer(folder, Net(compute), data, torch.utils.data.default_collate, args={"max_steps": 2})


def operator(name, fake):
    @torch.library.custom_op(f"shapes::{name}", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        calls.append(name)
        return torch.stack([x, x]) + torch.rand(())

    if fake is not None:
        noisy.register_fake(fake)
    return lambda x, weight, bias: noisy(x) * weight[0, 0]


def drawing(x):
    random.random()
    return x.new_empty(layout.linear_shape(x.shape, (2, 3, 3), device_dims=1))


def broken(x):
    raise NotImplementedError("not yet")


WRONG = {
    "3 dimensions, not 2": operator("rank", torch.empty_like),
    "dimension 0 has size 2, not 3": operator("size", lambda x: x.new_empty(3, *x.shape)),
}
RIGHT = {
    "right": operator("right", drawing),
    "dynamic": operator("dynamic", lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(), *x.shape)),
    "undeclared": operator("undeclared", None),
    "broken": operator("broken", broken),
}
library = torch.library.Library("shapes", "FRAGMENT")
library.define("meta(Tensor x) -> Tensor")
library.impl("meta", lambda x: x.sum(0), "CPU")
library.impl("meta", lambda x: x.sum(0, keepdim=True), "Meta")
WRONG["1 dimension, not 2"] = lambda x, weight, bias: torch.ops.shapes.meta(x) * weight


@pytest.mark.parametrize("text", WRONG)
def test_a_wrong_declaration_harms_no_eager_run_and_is_a_warning(tmp_path, text):
    finding = kit.only(kit.train(build(tmp_path, WRONG[text])), DECLARED)
    assert (finding.severity, finding.step) == ("warning", 1)
    assert text in finding.message and "test_operator_shapes.py" in finding.location
    assert kit.loud(trainguard.check(build(tmp_path, WRONG[text]))) == ["declared-shape-mismatch"]


@pytest.mark.quick
def test_a_fake_kernel_is_compared_with_the_real_result(tmp_path):
    assert kit.loud(kit.train(build(tmp_path, WRONG["3 dimensions, not 2"]), select=[DECLARED])) == [DECLARED]
    kit.quiet(kit.train(build(tmp_path, RIGHT["right"]), select=[DECLARED]), DECLARED)


@pytest.mark.parametrize("name", RIGHT)
def test_other_operators_run_once_per_step_and_change_nothing(tmp_path, name):
    calls.clear()
    report = kit.assert_unchanged(lambda: build(tmp_path, RIGHT[name]))
    assert calls == [name] * 4
    reasons = [entry.reason for entry in report.skipped if entry.rule == "declared-shape-mismatch"]
    assert [("not yet" in reason) for reason in reasons] == [True] * (name == "broken")
    assert ("declared-shape-mismatch" in report.checked) == (name != "broken")


def test_without_weights_a_declaration_is_skipped(tmp_path):
    @torch.library.custom_op("shapes::weighted", mutates_args=())
    def weighted(weight: torch.Tensor) -> torch.Tensor:
        return weight.sum(0)

    weighted.register_fake(torch.empty_like)
    built = build(tmp_path, lambda x, weight, bias: weighted(weight))
    assert kit.loud(trainguard.check(built)) == ["declared-shape-mismatch"]
    built.model.to("meta")
    report = trainguard.check(built)
    assert kit.loud(report) == []
    assert any("shapes::weighted: it ran on fake tensors only" in entry.reason for entry in report.skipped)


@pytest.mark.parametrize(
    ("compute", "text"),
    [
        (lambda x, weight, bias: functional.linear(x, weight, bias), "extra leading axes"),
        (lambda x, weight, bias: functional.linear(x, weight[0].t()), "has 3 features but the weight expects 4"),
        (lambda x, weight, bias: functional.linear(x, weight[0], bias=bias[0, :3]), "should be (4,)"),
    ],
)
def test_a_linear_that_does_not_fit_is_explained(tmp_path, compute, text):
    with pytest.raises(RuntimeError):
        build(tmp_path, compute).train()
    finding = kit.stopped(build(tmp_path, compute))
    assert finding.rule == "linear-shape-mismatch" and text in finding.message
    assert kit.only(trainguard.check(build(tmp_path, compute)), LINEAR).message == finding.message


@pytest.mark.quick
def test_a_bias_that_broadcasts_along_the_rows_is_a_warning(tmp_path):
    def compute(x, weight, bias):
        return functional.linear(x, weight[0], bias[0, :, None])

    net, x = Net(compute), torch.ones(4, 3)
    assert not torch.allclose(compute(x, net.weight, net.bias), functional.linear(x, net.weight[0], net.bias[0]))
    finding = kit.only(kit.train(build(tmp_path, compute)), LINEAR)
    assert finding.severity == "warning" and finding.location.endswith(kit.line_of(compute, "functional.linear"))
    fixed = build(tmp_path, lambda x, weight, bias: functional.linear(x, weight[0], bias[0]))
    kit.quiet(kit.train(fixed, select=[LINEAR]), LINEAR)


def test_look_alikes_of_a_wrong_linear_are_quiet(tmp_path):
    def compute(x, weight, bias):
        with contextlib.suppress(RuntimeError):
            functional.linear(x, weight)
        experts = sum(functional.linear(x, weight[i], bias[i]) for i in range(2)) + (x @ weight.mT).sum(0)
        return experts + functional.linear(x, weight[0], bias[:1]) + functional.linear(x, weight[0, 0])

    kit.quiet(kit.assert_unchanged(lambda: build(tmp_path, compute)), LINEAR)


def test_a_wrong_dtype_is_not_blamed_on_shapes(tmp_path):
    with pytest.raises(RuntimeError, match="dtype") as caught:
        kit.train(build(tmp_path, lambda x, weight, bias: functional.linear(x.double(), weight[0], bias[:1])))
    assert "linear-shape-mismatch" not in str(caught.value)


def test_a_librarys_wrong_declaration_is_a_note_only_in_a_compiled_run(tmp_path):
    namespace = {}
    exec(compile("def fake(x): return x.clone()", f"{Path(torch.__file__).parents[1]}/other.py", "exec"), namespace)
    compute = operator("installed", namespace["fake"])
    report = kit.train(build(tmp_path, compute))
    assert report.findings == [] and "declared-shape-mismatch" in report.checked
    built = build(tmp_path, compute)
    built.args.torch_compile = True
    finding = kit.only(trainguard.check(built), "declared-shape-mismatch")
    assert finding.severity == "note" and "Upgrade the library" in finding.fix
