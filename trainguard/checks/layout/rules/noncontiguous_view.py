"""`view` is called with a shape that the tensor's strides do not allow.

Why: splitting, slicing or transposing makes a tensor non-contiguous, and `view` cannot merge dimensions that are not
adjacent in memory. A fused QKV projection that is split by groups fails only when there is more than one KV group and
fewer groups than heads, so tests with plain multi-head attention miss it. A view that works only because the run's
batches have one row or one token is a warning.

Example:
    query, key, value = qkv.view(seq, batch, groups, -1).split(sizes, dim=3)
    query = query.view(seq, batch, -1, head_dim)

Fix:
    query = query.reshape(seq, batch, -1, head_dim)

Quiet for: legal views of non-contiguous tensors, `reshape`, and an exception that the model catches. trainguard never
turns the view into a reshape, because writes to the resulting copy would be lost.
"""

from typing import Any

from trainguard.checks.layout.facts import strides
from trainguard.checks.layout.facts.axes import LatentView
from trainguard.core.facts.forward import IllegalView
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "error", "warning")

_FIX = "Use .reshape(...) instead of .view(...), or call .contiguous() first"


def judge(view: IllegalView, setup: Setup) -> Findings:
    detail, evidence = _explain(view)
    message = f"Illegal view of a non-contiguous tensor in {view.module or 'the model or the loss'}: {detail}"
    yield RULE.error(message, fix=_FIX, location=view.location, evidence=evidence)


def judge_latent(latent: LatentView, setup: Setup) -> Findings:
    detail, evidence = _explain(latent.view)
    yield RULE.warning(
        f"A view in {latent.view.module or 'the model'} works only because the {latent.axis} size is 1. "
        f"With a larger one, {detail}",
        fix=_FIX,
        location=latent.view.location,
        evidence=evidence,
    )


def _explain(view: IllegalView) -> tuple[str, dict[str, Any]]:
    if view.shape is None or view.strides is None:
        return "the dimensions that it merges are not adjacent in memory", {}
    detail = str(strides.explain(view.shape, view.strides, view.target))
    evidence = fields_of(view, "module", "shape", "strides", "target")
    evidence["dimensions"] = list(strides.unmergeable(view.shape, view.strides, view.target) or ())
    if view.origin is not None:
        detail += f". These strides come from {view.origin.operation} at {view.origin.location}"
        evidence["origin"] = {"operation": view.origin.operation, "location": view.origin.location}
    return detail, evidence
