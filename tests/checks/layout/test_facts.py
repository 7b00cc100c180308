"""Every message of the layout rules, on hand-built facts."""

from dataclasses import replace

import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.layout.facts.axes import LatentView, MixedAxes
from trainguard.checks.layout.facts.buffers import StridedBuffer, UncheckedBuffer
from trainguard.checks.layout.facts.heads import Heads
from trainguard.checks.layout.facts.kernels import (
    ContractViolation,
    KernelArgument,
    KernelCall,
    KernelRejection,
    LoadFailure,
    WrongResult,
)
from trainguard.checks.layout.facts.leaks import FutureLeak, PackedLeak, PaddingLeak, RowLeak
from trainguard.checks.layout.facts.shapes import DeclaredShape, LinearCall, UncheckedOperator
from trainguard.core.facts.forward import IllegalView, StrideOrigin
from trainguard.core.facts.setup import Framework, ModelFacts, Setup

ATTENTION = "model.layers.0.self_attn"
PLACE = (ATTENTION, "LlamaAttention", "modeling.py:210")
COMPILED = Setup(ModelFacts(compiled=True))


class TestLeaks:
    @pytest.mark.parametrize(
        ("rule", "leak", "conclusion"),
        [
            ("cross-row-leak", RowLeak(*PLACE, 0.12), "A row's output depends on the other rows"),
            ("future-token-leak", FutureLeak(*PLACE, 0.12), "The model can see the tokens that it is trained to"),
            ("packed-sample-leak", PackedLeak(*PLACE, 0.12, marked_by="position_ids"), "Packed documents can see"),
            ("padding-leak", PaddingLeak(*PLACE, 0.12), "Padding affects the outputs"),
        ],
    )
    def test_each_kind(self, rule, leak, conclusion):
        finding = found(rule, leak)
        assert finding.message.startswith(conclusion)
        assert finding.message.endswith(f"changed the outputs by 12%, starting in {ATTENTION} (LlamaAttention)")
        assert (finding.severity, finding.location) == ("warning", ATTENTION)

    def test_a_large_leak_in_the_forward_method_of_a_tiny_model(self):
        finding = found("future-token-leak", FutureLeak("", "Decoder", "train.py:40", 1.23, tiny=True))
        assert "changed the outputs by 120%, starting in the model's forward method" in finding.message
        assert finding.message.endswith("measured this on a small model of the same architecture")
        assert finding.location == "train.py:40"

    def test_the_fix_for_packing_depends_on_the_mask_and_the_framework(self):
        rule, leak = "packed-sample-leak", PackedLeak(*PLACE, 0.12, marked_by="position_ids")
        assert found(rule, leak).fix.startswith("Set use_cache=False")
        assert found(rule, replace(leak, flat_mask=True)).fix.startswith("Remove the 2-D attention_mask")
        assert "neat_packing" in found(rule, leak, setup=Setup(framework=Framework("llamafactory"))).fix

    @pytest.mark.parametrize("side", ["left", "right"])
    def test_left_padding_can_be_moved_to_the_right(self, side):
        finding = found("padding-leak", PaddingLeak(*PLACE, 0.12, side=side))
        assert f"{side} padding" in finding.message and ("padding_side" in finding.fix) == (side == "left")


class TestDeclaredShapeMismatch:
    RULE = "declared-shape-mismatch"
    FAKE = DeclaredShape("ops::sharded_linear", "its fake kernel", (8, 6), (2, 8, 6), "ops.py:12", "compiled code")

    def test_a_fake_kernel_with_too_few_dimensions(self):
        finding = found(self.RULE, self.FAKE)
        assert finding.message.startswith("Wrong declared shape: ops::sharded_linear gives (2, 8, 6)")
        assert finding.severity == "warning" and "3 dimensions, not 2" in finding.message

    def test_a_contract_with_a_wrong_size(self):
        finding = found(self.RULE, DeclaredShape("rope_2d", "its contract", (2, 64), (2, 32), "train.py:7"))
        assert finding.severity == "error" and "dimension 1 has size 32, not 64" in finding.message

    def test_matching_and_dynamic_sizes(self):
        assert_quiet(self.RULE, replace(self.FAKE, declared=(2, 8, 6)), replace(self.FAKE, declared=(None, "N", 6)))

    def test_a_library_operator_matters_only_to_a_compiled_model(self):
        fact = replace(self.FAKE, of_library=True)
        assert_quiet(self.RULE, fact)
        finding = found(self.RULE, fact, setup=COMPILED)
        assert finding.severity == "note" and finding.fix.startswith("Upgrade the library")

    def test_an_operator_that_could_not_be_checked(self):
        fact = UncheckedOperator("ops::sharded_linear", "its arguments are not plain dense tensors", of_library=True)
        assert_quiet(self.RULE, fact)
        assert [entry.rule for entry in judge(self.RULE, fact, setup=COMPILED).skipped] == [self.RULE]


class TestHeadsNotDivisible:
    RULE = "heads-not-divisible"

    @pytest.mark.parametrize(
        ("heads", "conclusion", "fix"),
        [
            (Heads(ATTENTION, 12, 12, width=1000), "A hidden size of 1000 cannot be split", "a multiple of 12"),
            (Heads(ATTENTION, 12, 5), "Wrong number of KV heads", "one of 1, 2, 3, 4, 6, 12"),
            (Heads(ATTENTION, 12, 3, 2, 2), "Wrong tensor-parallel size: 3 KV heads", "one of 1, 3,"),
            (Heads(ATTENTION, 12, 12, 8, 8), "Wrong tensor-parallel size: 12 query heads", "one of 1, 2, 3, 4, 6, 12"),
        ],
    )
    def test_each_fault(self, heads, conclusion, fix):
        finding = found(self.RULE, heads)
        assert (finding.severity, finding.message.startswith(conclusion), fix in finding.fix) == ("error", True, True)
        assert found(self.RULE, replace(heads, library=False)).severity == "warning"

    def test_counts_that_divide(self):
        assert_quiet(self.RULE, Heads(ATTENTION, 12, 12, width=768), Heads(ATTENTION, 12, 4, 2, 2))


class TestKernels:
    CONTRACT, STALE = "kernel-contract", "stale-extension"
    TOKENS = KernelArgument("tokens", (2, 196, 12, 64), (150528, 768, 64, 1), "float32", "cuda:0")
    CALL = KernelCall("rope_2d", (TOKENS,), "model.py:88", "kernels/rope.so", "2.8.0")

    def test_a_violated_contract(self):
        problem = "tokens has 4 dimensions, not 3"
        fix = 'Pass tokens with the axes "B N D"'
        finding = found(self.CONTRACT, ContractViolation(self.CALL, "tokens", problem, fix))
        assert finding.message.splitlines() == [
            f"The call to rope_2d violates its contract: {problem}",
            "tokens is (2, 196, 12, 64) float32 on cuda:0",
        ]

    @pytest.mark.parametrize(
        ("complaint", "rule", "conclusion", "rebuilds"),
        [
            ("tokens must have 3 dimensions", CONTRACT, "rope_2d got invalid arguments", False),
            ("the head size must be a multiple of 128", CONTRACT, "rope_2d rejected its arguments", True),
            ("tokens must have 4 dimensions", STALE, "Extension probably built against another torch", True),
        ],
    )
    def test_a_kernel_that_raises(self, complaint, rule, conclusion, rebuilds):
        finding = found(rule, fact := KernelRejection(self.CALL, complaint))
        assert finding.message.startswith(conclusion) and complaint in finding.message
        assert ("against torch 2.8.0" in finding.fix) == rebuilds
        assert_quiet(self.STALE if rule == self.CONTRACT else self.CONTRACT, fact)

    def test_a_result_that_differs_from_the_reference(self):
        compiled = WrongResult(self.CALL, "Mismatched elements: 301056 / 301056 (100.0%)")
        in_python = replace(compiled, call=replace(self.CALL, library=None))
        assert found(self.STALE, compiled).message.startswith("Extension may be built against another torch")
        assert found(self.CONTRACT, in_python).message.startswith("rope_2d disagrees with the reference")
        assert_quiet(self.CONTRACT, compiled)
        assert_quiet(self.STALE, in_python)

    def test_a_missing_symbol(self):
        finding = found(self.STALE, LoadFailure("flash_attn_2_cuda.so", "_ZN3c104cuda9SetDeviceEi", "2.8.0", None))
        assert finding.message.startswith("Extension built against another torch version: flash_attn_2_cuda.so")


class TestLinearShapeMismatch:
    RULE = "linear-shape-mismatch"

    @pytest.mark.parametrize(
        ("shapes", "conclusion", "fix"),
        [
            (((8, 768), (768,)), "a 1-D weight is ambiguous", "(1, in)"),
            (((8, 768), (2, 768), None, 1), "a 1-D weight after 1 device axes", "(1, in)"),
            (((8, 768), (2, 10, 768)), "the weight has extra leading axes (2,)", "device_dims=1"),
            (((), (10, 768)), "a 0-D input has no feature axis", "size 768"),
            (((8, 768), (768, 10)), "the input has 768 features but the weight expects 10", "Transpose"),
            (((8, 1024), (10, 768)), "the input has 1024 features but the weight expects 768", "in_features"),
            (((8, 768), (10, 768), (12,)), "the bias should be (10,)", "shape (10,)"),
            (((8, 768), (10, 768), ()), "a 0-D bias is ambiguous", "shape (10,)"),
        ],
    )
    def test_a_call_that_fails(self, shapes, conclusion, fix):
        finding = found(self.RULE, LinearCall(*shapes, module="classifier"))
        assert finding.message.startswith(f"Shape mismatch in classifier: {conclusion}")
        assert (finding.severity, fix in finding.fix) == ("error", True)

    def test_a_bias_that_is_broadcast(self):
        call = LinearCall((8, 768), (8, 768), (8, 1), ran=True)
        finding = found(self.RULE, call)
        assert finding.severity == "warning" and "a linear layer: the bias is broadcast" in finding.message
        assert_quiet(self.RULE, replace(call, bias=(1, 8)), LinearCall((8, 768), (2, 10, 768), (2, 10), 1))


class TestNoncontiguousCollective:
    RULE = "noncontiguous-collective"

    @pytest.mark.parametrize(
        ("collective", "strides", "harm", "consequence"),
        [
            ("all_reduce", (16, 2), "gaps", "gaps in memory"),
            ("all_reduce", (0, 1), "overlap", "share memory"),
            ("all_to_all_single", (1, 4), "order", "transposed in memory"),
            ("all_reduce", (1, 4), "disagreement", "rank 1 orders the dimensions differently"),
            ("send", (1, 4), "refused", "gloo refuses"),
        ],
    )
    def test_each_harm(self, collective, strides, harm, consequence):
        message = found(self.RULE, StridedBuffer(collective, "gloo", (4, 8), strides, harm, "train.py:61", 1)).message
        assert message.startswith(f"{collective} gets a non-contiguous tensor") and consequence in message

    def test_a_tensor_that_could_not_be_judged(self):
        report = judge(self.RULE, UncheckedBuffer("all_reduce", "train.py:61", "the backend is not known"))
        assert (report.findings, [entry.rule for entry in report.skipped]) == ([], [self.RULE])


class TestNoncontiguousView:
    RULE = "noncontiguous-view"
    VIEW = IllegalView(ATTENTION, "model.py:90", (2, 12, 128, 64), (98304, 64, 768, 1), (24, 128, 64))

    def test_a_traced_view(self):
        finding = found(self.RULE, replace(self.VIEW, origin=StrideOrigin("transpose", "model.py:87")))
        assert finding.message.startswith(f"Illegal view of a non-contiguous tensor in {ATTENTION}")
        assert finding.message.endswith("These strides come from transpose at model.py:87")
        assert (finding.severity, finding.evidence["dimensions"]) == ("error", [0, 1])

    def test_an_untraced_view(self):
        message = found(self.RULE, IllegalView(None, "model.py:90")).message
        assert message.startswith("Illegal view of a non-contiguous tensor in the model or the loss")

    def test_a_view_that_works_only_for_one_row(self):
        finding = found(self.RULE, LatentView(self.VIEW, "batch"))
        assert finding.severity == "warning" and "works only because the batch size is 1" in finding.message


def test_reshape_mixes_axes():
    fact = MixedAxes(
        "sequence", ATTENTION, "model.py:84", ("batch", "sequence", "768"), ("batch", "12", "sequence", "64")
    )
    assert found("reshape-mixes-axes", fact).message == (
        f"A reshape mixes the sequence axis with other axes: {ATTENTION} reshapes (batch, sequence, 768) to "
        "(batch, 12, sequence, 64) without a transpose"
    )


@pytest.mark.parametrize(
    ("complaint", "justified"),
    [
        ("q must have 4 dimensions", False),
        ("rope: q must be a 4D tensor, but got 0", False),
        ("Expected q to have 4 dimensions", False),
        ("Expected q.dim() == 4 to be true, but got false.", False),
        ("q must be contiguous", False),
        ("k must be contiguous", True),
        ("k must be 4-dimensional", True),
        ("q must have 4 dimensions or 5", None),
        ("q must have at least 4 dimensions", None),
        ("q must be contiguous in the last dimension", None),
        ("workspace must have 4 dimensions", None),
    ],
)
def test_which_complaints_can_be_tested(complaint, justified):
    arguments = (KernelArgument("q", (1, 2, 3, 4)), KernelArgument("k", (1, 2, 3), contiguous=False))
    assert KernelRejection(KernelCall("rope", arguments, None), complaint).justified is justified
