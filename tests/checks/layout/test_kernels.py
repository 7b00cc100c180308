"""kernel-contract and stale-extension, on extensions that are really compiled."""

import pytest
import torch

import trainguard
from examples import extension, toy
from examples.rotary_kernel import Rotary, Rotate, with_contract
from tests import kit
from trainguard import TrainGuardError
from trainguard.layout import contract, linear_shape
from trainguard.tracing.kernel_errors import kernel_fault


@pytest.fixture(scope="session")
def fresh():
    return extension.load(extension.build(extension.ROTARY))


@pytest.fixture(scope="session")
def stale():
    return extension.load(extension.build(extension.ROTARY, stale=True))


@pytest.fixture(scope="session")
def scaling():
    library = extension.build(extension.ROOT / "tests/layout/scaling.cpp")
    torch.ops.load_library(library)
    return str(library)


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        self.function(x)
        return x


def around(folder, function):
    return toy.trainer(str(folder), lambda: Apply(function))


def fault_of(function):
    with pytest.raises(Exception) as caught:
        function()
    return kernel_fault(caught.value)


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, with_contract], ids=["bare", "contract"])
class TestRotary:
    def test_the_caller_is_wrong(self, tmp_path, fresh, wrap):
        finding = kit.stopped(toy.trainer(str(tmp_path), lambda: Rotary(wrap(fresh.rope_2d), split_heads=False)))
        assert (finding.rule, finding.step, finding.count) == ("kernel-contract", 1, 1)
        assert len(finding.evidence["shapes"]["tokens"]) == 3
        assert finding.location.endswith(kit.line_of(Rotate.forward, "kernel(tokens"))
        assert kit.saved_report(tmp_path)["verdict"] == "fail"

    def test_the_extension_is_stale(self, tmp_path, stale, wrap):
        with pytest.raises(TrainGuardError) as caught:
            kit.train(toy.trainer(str(tmp_path), lambda: Rotary(wrap(stale.rope_2d))))
        (finding,) = caught.value.findings
        assert (finding.rule, finding.step) == ("stale-extension", 1)
        assert stale.__file__ in finding.message and torch.__version__ in finding.fix
        assert str(caught.value.__cause__) == "tokens must have 4 dimensions"

    @pytest.mark.parametrize("settings", [{"on_error": "warn"}, {"ignore": ["stale-extension"]}])
    def test_with_warn_or_ignore_the_kernels_exception_is_raised(self, tmp_path, stale, wrap, settings):
        built = toy.trainer(str(tmp_path), lambda: Rotary(wrap(stale.rope_2d)))
        callback = kit.guard(built, **settings)
        with pytest.raises(RuntimeError, match=r"^tokens must have"):
            built.train()
        assert kit.loud(callback.report) == ([] if "ignore" in settings else ["stale-extension"])

    def test_a_kernel_that_is_right_to_refuse(self, tmp_path, fresh, wrap):
        kernel = wrap(fresh.rope_2d)
        finding = kit.stopped(around(tmp_path, lambda x: kernel(torch.ones(2, 3, 1, 6), torch.ones(2, 3, 2).long())))
        assert finding.rule == "kernel-contract" and "multiple of 4" in finding.message

    def test_a_healthy_run_is_unchanged(self, tmp_path, fresh, wrap):
        report = kit.assert_unchanged(lambda: toy.trainer(str(tmp_path), lambda: Rotary(wrap(fresh.rope_2d))))
        kit.quiet(report, "kernel-contract")
        kit.quiet(report, "stale-extension")


def test_arguments_are_recovered_only_where_that_runs_no_code_of_the_user(fresh, stale):
    tokens, positions, calls = torch.ones(2, 3, 4, 8), torch.ones(2, 3, 2).long(), []

    def make():
        calls.append(1)
        return tokens

    flat = fault_of(lambda: fresh.rope_2d(tokens.transpose(1, 2)[:, 0], positions))
    assert flat.justified and flat.call.arguments[0].shape == (2, 3, 8)
    assert fault_of(lambda: stale.rope_2d(make(), positions)).justified is None and calls == [1]
    assert fault_of(lambda: fresh.rope_2d(positions, tokens)).justified is None
    assert fault_of(lambda: torch.bmm(tokens, positions)) is None


def test_an_operator_behind_torch_ops(tmp_path, scaling):
    twice = torch.ops.trainguard_scaling.twice
    finding = kit.stopped(around(tmp_path, lambda x: twice(x.detach())))
    assert (finding.rule, finding.evidence["library"]) == ("kernel-contract", scaling)
    assert "got invalid arguments" in finding.message and len(finding.evidence["shapes"]["matrix"]) == 3

    def checked():
        return contract(twice, inputs={"matrix": "R C"}, reference=lambda matrix, wrong: matrix * 2)

    checked()(torch.ones(2, 2), False)
    with pytest.raises(TrainGuardError, match=r"stale-extension.*scaling\.so disagrees"):
        checked()(torch.ones(2, 2), True)


@pytest.mark.parametrize(("namespace", "rules"), [("c10", ["stale-extension"]), ("other", [])])
def test_a_missing_symbol(tmp_path, namespace, rules):
    source = tmp_path / "old.cpp"
    source.write_text(f"namespace {namespace} {{ extern int removed; }}\nint* used = &{namespace}::removed;\n")
    library = extension.build(source)
    built = around(tmp_path, lambda x: extension.load(library))
    callback = kit.guard(built)
    with pytest.raises(TrainGuardError if rules else ImportError):
        built.train()
    (found,) = callback.report.findings
    assert (found.rule, found.evidence.get("library")) == (
        (*rules, str(library)) if rules else ("forward-failed", None)
    )


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"on_error": "warn"}, ["error"]),
        ({"severity": {"kernel-contract": "warning"}}, ["warning"]),
        ({"ignore": ["kernel-contract"]}, []),
    ],
)
def test_a_violation_need_not_stop_the_run(tmp_path, settings, found):
    kernel = contract(torch.relu, inputs={"x": "B N"})
    built = around(tmp_path, kernel)
    report = kit.train(built, **settings)
    assert built.state.global_step == 3
    assert [finding.severity for finding in report.findings] == found
    with pytest.raises(TrainGuardError):
        kernel(torch.ones(1))


@pytest.mark.quick
def test_a_violation_stops_the_run(tmp_path):
    rule = "kernel-contract"
    assert kit.stopped(around(tmp_path, contract(torch.relu, inputs={"x": "B N"})), select=[rule]).rule == rule
    kit.quiet(kit.train(around(tmp_path, contract(torch.relu, inputs={"x": "B N D"})), select=[rule]), rule)


def test_preflight_finds_a_violation(tmp_path):
    assert kit.loud(trainguard.check(around(tmp_path, contract(torch.relu, inputs={"x": "B N"})))) == [
        "kernel-contract"
    ]


def test_what_another_helper_raises_in_a_step_is_reported(tmp_path):
    finding = kit.stopped(around(tmp_path, lambda x: linear_shape(x.shape, (3, 5))))
    assert (finding.rule, finding.step) == ("linear-shape-mismatch", 1)


def test_settings_apply_in_the_backward_pass_and_end_with_a_failed_run(tmp_path):
    kernel = contract(torch.clone, inputs={"gradient": "B N"})
    report = kit.train(around(tmp_path, lambda x: x.requires_grad and x.register_hook(kernel)), on_error="warn")
    assert kit.only(report, "kernel-contract").count == 3
    built = around(tmp_path, lambda x: 1 / 0)
    kit.guard(built, on_error="warn")
    with pytest.raises(ZeroDivisionError):
        built.train()
    with pytest.raises(TrainGuardError):
        kernel(torch.ones(1))


def test_pybind11_names_the_argument():
    bound = extension.load(extension.build(extension.ROOT / "tests/layout/bound.cpp", stale=True))
    w, x = torch.ones(2), torch.ones(2, 3, 4, 8)
    fault = fault_of(lambda: bound.check(w, x))
    assert (fault.justified, fault.call.library) == (False, bound.__file__)
    assert fault_of(lambda: bound.check(x, w)).justified
