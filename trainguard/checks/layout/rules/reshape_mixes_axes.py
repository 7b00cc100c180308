"""A reshape without a transpose mixes up the batch, sequence, head and feature axes.

Why: `view` and `reshape` never reorder elements. Splitting or merging heads without the transpose gives the right shape
with the wrong contents: tokens are mixed with other tokens, including later ones, and the model still trains.
trainguard resizes the first batch to prime numbers of rows and tokens, and follows each axis through every reshape in a
dry run. After a finding, the leak rules are skipped.

Example:
    query = query.view(batch, heads, length, head_dim)

Fix:
    query = query.view(batch, length, heads, head_dim).transpose(1, 2)

Quiet for: folding the batch into the heads, attention windows, repeated KV heads, expert routing, and the shift of
relative positions. For images and audio only the batch axis is followed.
"""

from trainguard.checks.layout.facts.axes import MixedAxes
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "warning")


def judge(mixed: MixedAxes, setup: Setup) -> Findings:
    before, after = (f"({', '.join(shape)})" for shape in (mixed.before, mixed.after))
    yield RULE.warning(
        f"A reshape mixes the {mixed.axis} axis with other axes: {mixed.module or 'the model'} reshapes {before} to "
        f"{after} without a transpose",
        fix="Reorder axes with transpose or permute, and reshape only adjacent axes: "
        "x.view(B, L, H, D).transpose(1, 2) to split heads, x.transpose(1, 2).reshape(B, L, H * D) to merge them",
        location=mixed.location,
        evidence=fields_of(mixed, "module", "axis", "before", "after"),
    )
