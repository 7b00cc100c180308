"""The input, weight and bias of a linear layer do not fit.

Why: a weight is (out, in) and a bias is (out,). Further leading axes are legal only as device axes, the same on both.
`F.linear` refuses a wrong weight without naming the layer, and broadcasts a wrong bias without a word: a bias of
shape (out, 1) is added along the rows whenever there happen to be `out` of them. That is a warning.

Example:
    F.linear(x, weight, bias)          # weight (devices, out, in), bias (devices, out)

Fix:
    F.linear(x, weight[rank], bias[rank])

Quiet for: fused expert weights that are indexed or batched before use, quantised storage shapes, DTensor shards
(their global shapes count), a bias of shape (1, out), and a failure that the model catches itself.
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
        f"{call.module or 'a linear layer'} gets {shapes}: {detail}",
        fix=fix,
        location=call.location,
        evidence=fields_of(call, "module", "input", "weight", "bias", "device_dims"),
    )


def _weight_fault(call: LinearCall) -> tuple[str, str] | None:
    rank = len(call.weight) - call.device_dims
    if rank < 2:
        after = f" after {call.device_dims} device axes" if call.device_dims else ""
        return (
            f"a {max(rank, 0)}-D weight{after} is ambiguous, since it does not tell outputs from inputs",
            "give the weight both axes, as (out, in); a single output is (1, in)",
        )
    if rank > 2:
        return (
            f"the weight's axes {call.weight[call.device_dims : -2]} before (out, in) are not device axes",
            "select this device's or this expert's weight first; in layout.linear_shape, declare device axes with "
            f"device_dims={len(call.weight) - 2}",
        )
    if not call.input:
        return "a 0-D input has no feature axis", f"give the input a last axis of size {call.weight[-1]}"
    if call.input[-1] != call.weight[-1]:
        detail = f"the input has {call.input[-1]} features and the weight takes {call.weight[-1]}"
        if call.input[-1] == call.weight[-2]:
            return detail, "if the weight is stored as (in, out), transpose it; else make the two widths equal"
        return detail, "make the two widths equal; a weight that is sharded by columns needs the same shard of input"
    return None


def _bias_fault(call: LinearCall) -> tuple[str, str] | None:
    wanted = call.weight[:-1]
    if call.bias is None or call.bias == wanted:
        return None
    detail = f"the bias should be {wanted}" if call.bias else "a 0-D bias is ambiguous, since it has no output axis"
    return detail, f"give the bias shape {wanted}, sharded as the weight's outputs are"


def _broadcast(call: LinearCall) -> tuple[str, str] | None:
    if call.bias is None or len(call.weight) != 2:
        return None
    outputs = call.weight[0]
    if (call.bias or (1,))[-1] == outputs:
        return None
    return (
        f"the bias is broadcast, so all {outputs} outputs of a row get the same value",
        f"give the bias shape ({outputs},)",
    )
