"""The shapes of a linear layer's input, weight and bias do not match.

Why: a weight has shape (out, in) and a bias (out,). More leading axes are allowed only as device axes, which must be
the same on both. `F.linear` rejects a wrong weight without naming the layer (an error here). It silently broadcasts a
wrong bias: one of shape (out, 1) is added along the rows whenever there happen to be `out` rows (a warning here).
`F.linear` is checked in the forward pass of the first batch, and of any batch with a new layout.

Example:
    F.linear(x, weight, bias)          # weight (devices, out, in), bias (devices, out)

Fix:
    F.linear(x, weight[rank], bias[rank])

Quiet for: fused expert weights that are indexed or batched before use, quantized storage shapes, DTensor shards (their
global shapes are used), a bias of shape (1, out), and an exception that the model catches.
"""

from trainguard.checks.layout.facts.shapes import LinearCall
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "error", "warning")


def judge(call: LinearCall, setup: Setup) -> Findings:
    fault = _broadcast(call) if call.ran else _weight_fault(call) or _bias_fault(call)
    if fault is None:
        return
    detail, fix = fault
    shapes = f"input {call.input}, weight {call.weight}" + ("" if call.bias is None else f", bias {call.bias}")
    yield RULE.finding(
        "warning" if call.ran else "error",
        f"Shape mismatch in {call.module or 'a linear layer'}: {detail} ({shapes})",
        fix=fix,
        location=call.location,
        evidence=fields_of(call, "module", "input", "weight", "bias", "device_dims"),
    )


def _weight_fault(call: LinearCall) -> tuple[str, str] | None:
    rank = len(call.weight) - call.device_dims
    if rank < 2:
        after = f" after {call.device_dims} device axes" if call.device_dims else ""
        return (
            f"a {max(rank, 0)}-D weight{after} is ambiguous, as it has no separate output and input axes",
            "Give the weight the shape (out, in), or (1, in) for a single output",
        )
    if rank > 2:
        return (
            f"the weight has extra leading axes {call.weight[call.device_dims : -2]} before (out, in)",
            "Select one device's or expert's weight first, as in weight[i]. If this is a call of trainguard's "
            f"layout.linear_shape, you can pass device_dims={len(call.weight) - 2} instead",
        )
    if not call.input:
        return "a 0-D input has no feature axis", f"Give the input a last axis of size {call.weight[-1]}"
    if call.input[-1] != call.weight[-1]:
        detail = f"the input has {call.input[-1]} features but the weight expects {call.weight[-1]}"
        if call.input[-1] == call.weight[-2]:
            return detail, "Transpose the weight if it is stored as (in, out). Otherwise make the two sizes equal"
        return detail, "Make in_features equal to the input's last size. If the weight is sharded, shard the input too"
    return None


def _bias_fault(call: LinearCall) -> tuple[str, str] | None:
    wanted = call.weight[:-1]
    if call.bias is None or call.bias == wanted:
        return None
    detail = f"the bias should be {wanted}" if call.bias else "a 0-D bias is ambiguous, as it has no output axis"
    return detail, f"Give the bias shape {wanted}, with one value for each output of the weight"


def _broadcast(call: LinearCall) -> tuple[str, str] | None:
    if call.bias is None or len(call.weight) != 2:
        return None
    outputs = call.weight[0]
    if (call.bias or (1,))[-1] == outputs:
        return None
    return (
        f"the bias is broadcast, so all {outputs} outputs of a row get the same bias value",
        f"Give the bias shape ({outputs},)",
    )
