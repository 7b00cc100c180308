"""A legal reshape scrambles the batch, sequence, head and feature axes.

Why: `view` and `reshape` never move data. Splitting or merging heads without the transpose gives the right shape with
the wrong contents: tokens are mixed with their neighbours, later ones included, and the model still trains.

Example:
    query = query.view(batch, heads, length, head_dim)

Fix:
    query = query.view(batch, length, heads, head_dim).transpose(1, 2)

Quiet for: folding the batch into the heads, windows, repeated KV heads, expert routing, and the shift of relative
positions. For images and sound only the batch axis is followed.
"""

from trainguard.checks.layout.facts.axes import MixedAxes
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "warning")


def judge(scramble: MixedAxes, setup: Setup) -> Findings:
    before, after = (f"({', '.join(shape)})" for shape in (scramble.before, scramble.after))
    yield RULE.warning(
        f"{scramble.module or 'the model'} reshapes {before} to {after}. A reshape moves no data, so the "
        f"{scramble.axis} axis is mixed with its neighbours",
        fix="reorder axes with transpose or permute, and reshape only axes that are side by side: "
        "x.view(B, L, H, D).transpose(1, 2) to split heads, x.transpose(1, 2).reshape(B, L, H * D) to merge them",
        location=scramble.location,
        evidence=fields_of(scramble, "module", "axis", "before", "after"),
    )
