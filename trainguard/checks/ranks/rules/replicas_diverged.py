"""Parameters that DDP or ZeRO is meant to keep equal differ between ranks.

Why: DDP copies the weights once and from then on only averages gradients. A weight that one rank changes, or a pass
that goes around the wrapper, leaves each rank training a model of its own, and only rank 0's is saved. Each step
compares a checksum of one in sixteen of the parameters, so each is covered in 16 steps and a drift is named
within 18. A run that ends sooner is covered in part. A frozen parameter is read twice, and again only after torch has
noted a write to it. A difference in frozen parameters alone is a warning. The finding says which cause holds: a
bypassed wrapper, a model that was moved after wrapping, gradients that differ, or a weight that one rank changed.

Example:
    loss = model.module(**batch).loss   # gradients are never averaged

Fix:
    loss = model(**batch).loss
    Make any change to the weights on every rank, with the same values, and set `requires_grad` before wrapping.

Quiet for: buffers and parameters that DDP is told to ignore. A fully sharded model (FSDP2, ZeRO-3) has no replicas.
Other sharded models, DDP over a part of the ranks, a communication hook of your own and local SGD (updates under
`no_sync`, or a model averager) are listed as skipped. Ignore the rule for local SGD that is written by calling the
unwrapped model.

Reports: https://github.com/k2-fsa/icefall/issues/226, https://github.com/pytorch/pytorch/issues/104336
"""

from trainguard.checks.ranks.facts import Drift
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import listed

RULE = Rule(__name__, __doc__, "error", "warning")

_CAUSES = {
    "bypassed": (
        "a step's passes went around the DDP wrapper, so its gradients were not averaged",
        "call the DDP wrapper itself, not .module or the unwrapped model",
    ),
    "moved": (
        "it was moved, cast, replaced or unfrozen after DDP wrapped the model, so its gradient is not averaged",
        "move, cast and unfreeze the model before it is wrapped",
    ),
    "gradients": (
        "the gradients differ between the ranks after DDP has averaged them",
        "change gradients on every rank alike, and make the last backward pass of a step outside no_sync",
    ),
    "changed": (
        "the gradients were equal, so one rank has changed the weight itself",
        "change weights on every rank alike, not under a test of the rank or with a rank's own data or seed",
    ),
}


def judge(drift: Drift, setup: Setup) -> Findings:
    usual, *others = drift.groups
    odd = sorted(rank for group in others for rank in group)
    kind = "parameter" if drift.trainable else "frozen parameter"
    cause, fix = _CAUSES[drift.cause]
    yield RULE.finding(
        "error" if drift.trainable else "warning",
        f"{kind} {drift.names[0]} on {listed(odd)} differs from that on {listed(usual)}, so the ranks no longer hold "
        f"one model ({len(drift.names):,} of {drift.compared:,} parameters differ): {cause}",
        fix=fix,
        location=drift.names[0],
        # Without a majority, nothing tells which side has moved.
        ranks=odd if len(usual) > len(others[0]) else sorted([*usual, *odd]),
        evidence={
            "parameters": list(drift.names[:20]),
            "differing": len(drift.names),
            "compared": drift.compared,
            "cause": drift.cause,
        },
    )
