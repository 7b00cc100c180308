"""A `view` asks for a shape that the tensor's strides do not allow.

Why: splitting, slicing or transposing leaves a tensor's elements apart or out of order in memory, and `view` cannot
merge such dimensions. A fused QKV projection that is split by groups fails exactly when there is more than one KV
group and fewer than there are heads, so tests with plain multi-head attention miss it. A view that is legal only
because the run's batches have one row or one token is a warning.

Example:
    query, key, value = qkv.view(seq, batch, groups, -1).split(sizes, dim=3)
    query = query.view(seq, batch, -1, head_dim)

Fix:
    query = query.reshape(seq, batch, -1, head_dim)

Quiet for: legal views of strided tensors, `reshape`, and a failure that the model catches itself. trainguard never
turns the view into a reshape, because writes through a copy would be lost.
"""

from typing import Any

from trainguard.checks.layout.facts import strides
from trainguard.checks.layout.facts.axes import LatentView
from trainguard.core.facts.forward import IllegalView
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "error", "warning")

_FIX = "use .reshape(...) in place of .view(...), or call .contiguous() first"


def judge(view: IllegalView, setup: Setup) -> Findings:
    detail, evidence = _explain(view)
    message = f"illegal view in {view.module or 'the model or the loss'}: {detail}"
    yield RULE.error(message, fix=_FIX, location=view.location, evidence=evidence)


def judge_latent(latent: LatentView, setup: Setup) -> Findings:
    detail, evidence = _explain(latent.view)
    yield RULE.warning(
        f"a view in {latent.view.module or 'the model'} is legal only because the {latent.axis} size is 1. "
        f"With a larger one, {detail}",
        fix=_FIX,
        location=latent.view.location,
        evidence=evidence,
    )


def _explain(view: IllegalView) -> tuple[str, dict[str, Any]]:
    if view.shape is None or view.strides is None:
        return "the tensor is not contiguous in the dimensions that the view merges", {}
    detail = str(strides.explain(view.shape, view.strides, view.target))
    evidence = fields_of(view, "module", "shape", "strides", "target")
    evidence["dimensions"] = list(strides.unmergeable(view.shape, view.strides, view.target) or ())
    if view.origin is not None:
        detail += f". These strides come from {view.origin.operation} at {view.origin.location}"
        evidence["origin"] = {"operation": view.origin.operation, "location": view.origin.location}
    return detail, evidence
