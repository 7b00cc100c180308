"""Parameters that DDP or ZeRO should keep equal differ between ranks.

Why: DDP copies the weights once, and from then on only averages gradients. If one rank changes a weight, or a forward
pass bypasses the wrapper, each rank trains a different model, and only rank 0's is saved.

Each step compares a checksum of 1 in 16 of the parameters, so each parameter is covered in 16 steps and a difference is
reported within 18. A shorter run is covered in part. A frozen parameter is read twice, and again only after PyTorch has
recorded a write to it. A difference in frozen parameters alone is a warning. The finding names the cause: a bypassed
wrapper, a model that was moved after wrapping, gradients that differ, or a weight that one rank changed.

Example:
    loss = model.module(**batch).loss   # gradients are never averaged

Fix:
    loss = model(**batch).loss
    Make any change to the weights on every rank, with the same values, and set `requires_grad` before wrapping.

Quiet for: buffers, and parameters that DDP is set to ignore. A fully sharded model (FSDP2, ZeRO-3) has no replicas.
Other sharded models, DDP over a subset of the ranks, a custom communication hook and local SGD (updates under
`no_sync`, or a model averager) are listed as skipped. Ignore the rule if you implement local SGD by calling the
unwrapped model.

Reports: https://github.com/k2-fsa/icefall/issues/226, https://github.com/pytorch/pytorch/issues/104336
"""

from trainguard.checks.ranks.facts import Drift
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import listed

RULE = Rule(__name__, __doc__, "error", "warning")

_CAUSES = {
    "bypassed": (
        "A forward pass bypassed the DDP wrapper, so the gradients were not averaged",
        "Call the DDP wrapper itself, not .module or the unwrapped model",
    ),
    "moved": (
        "It was moved, cast, replaced or unfrozen after DDP wrapped the model, so its gradient is not averaged",
        "Move, cast and unfreeze the model before it is wrapped",
    ),
    "gradients": (
        "The gradients differ between the ranks after DDP has averaged them",
        "Change gradients in the same way on every rank, and run the last backward pass of a step outside no_sync",
    ),
    "changed": (
        "The gradients were equal, so one rank has changed the weight itself",
        "Change weights in the same way on every rank: not under `if rank == 0`, and not with per-rank data or seeds",
    ),
}


def judge(drift: Drift, setup: Setup) -> Findings:
    largest, *others = drift.groups
    outliers = sorted(rank for group in others for rank in group)
    kind = "parameter" if drift.trainable else "frozen parameter"
    cause, fix = _CAUSES[drift.cause]
    yield RULE.finding(
        "error" if drift.trainable else "warning",
        f"The ranks no longer have the same model: {kind} {drift.names[0]} on {listed(outliers)} differs from that on "
        f"{listed(largest)} ({len(drift.names):,} of {drift.compared:,} parameters differ). {cause}",
        fix=fix,
        location=drift.names[0],
        # Without a majority, it is unknown which side has changed.
        ranks=outliers if len(largest) > len(others[0]) else sorted([*largest, *outliers]),
        evidence={
            "parameters": list(drift.names[:20]),
            "differing": len(drift.names),
            "compared": drift.compared,
            "cause": drift.cause,
        },
    )
