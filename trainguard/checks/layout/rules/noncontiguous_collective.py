"""A `torch.distributed` collective gets a non-contiguous tensor that the backend mishandles.

Why: gloo's `all_reduce`, `reduce`, `broadcast` and `scatter` treat a tensor as one block of memory. If it has gaps,
they miss some of its elements and overwrite the neighboring ones. If the ranks order the dimensions differently, they
combine the wrong elements. No error is raised. To compare that order, a rank with a transposed tensor waits up to 5
seconds for the others. Each layout is compared once, and a run compares at most 1,024. On other backends a
non-contiguous tensor is listed as skipped. Functional collectives and those inside `torch.compile` are not seen.

Example:
    dist.all_reduce(statistics[:, 0])

Fix:
    column = statistics[:, 0].contiguous()
    dist.all_reduce(column)
    statistics[:, 0] = column

Quiet for: collectives that make their own copy, such as gloo's `all_gather`; a tensor without gaps that is transposed
the same way on every rank; unusual strides on dimensions of size 1; a group of one rank; calls made by torch itself.
"""

from trainguard.checks.layout.facts.buffers import StridedBuffer, UncheckedBuffer
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "error")

_HARM = {
    "gaps": "it has gaps in memory, so {backend} would silently use the wrong elements",
    "overlap": "its elements share memory, as after expand(), so {backend} would access memory past its end",
    "order": "it is transposed in memory, so {backend} would write the elements to the wrong places",
    "disagreement": "rank {rank} orders the dimensions differently in memory, so {backend} would mix up elements",
    "refused": "{backend} refuses such tensors",
}


def judge(buffer: StridedBuffer, setup: Setup) -> Findings:
    harm = _HARM[buffer.harm].format(backend=buffer.backend, rank=buffer.other_rank)
    yield RULE.error(
        f"{buffer.collective} gets a non-contiguous tensor: {harm} (shape {buffer.shape}, strides {buffer.strides})",
        fix="Pass buffer = tensor.contiguous() instead. If the collective writes to it, then call tensor.copy_(buffer)",
        location=buffer.location,
        evidence=fields_of(buffer, "collective", "backend", "shape", "strides", "harm"),
    )


def judge_unchecked(buffer: UncheckedBuffer, setup: Setup) -> Findings:
    yield RULE.skipped(f"{buffer.collective} at {buffer.location} gets a non-contiguous tensor, and {buffer.reason}")
