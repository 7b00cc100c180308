"""A tensor handed to a `torch.distributed` collective has gaps or an order that the backend mishandles.

Why: gloo's `all_reduce`, `reduce`, `broadcast` and `scatter` take a tensor as one block of memory. With gaps they
miss some of its elements and overwrite their neighbours, and where the ranks order the dimensions differently they
pair up the wrong elements. No error is raised.

Example:
    dist.all_reduce(statistics[:, 0])

Fix:
    column = statistics[:, 0].contiguous()
    dist.all_reduce(column)
    statistics[:, 0] = column

Quiet for: collectives that copy for themselves, such as gloo's `all_gather`; a tensor without gaps that is transposed
alike on every rank; odd strides on size-1 dimensions; a group of one; torch's own calls.
"""

from trainguard.checks.layout.facts.buffers import StridedBuffer, UnjudgedBuffer
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of

RULE = Rule(__name__, __doc__, "error")

_HARM = {
    "gaps": "it has gaps, and {backend} takes it as one block, so it would miss elements and use their neighbours",
    "overlap": "its elements share memory, and {backend} takes it as one block, so it would run past their end",
    "order": "its dimensions are out of order in memory, and {backend} would fill it in memory order",
    "disagreement": "rank {rank} orders the dimensions differently in memory, so {backend} would pair wrong elements",
    "refused": "{backend} refuses a tensor that is not contiguous",
}


def judge(buffer: StridedBuffer, setup: Setup) -> Findings:
    harm = _HARM[buffer.harm].format(backend=buffer.backend, rank=buffer.other_rank)
    yield RULE.error(
        f"{buffer.collective} gets a tensor of shape {buffer.shape} with strides {buffer.strides}: {harm}",
        fix="pass buffer = tensor.contiguous(); if the collective writes to it, follow with tensor.copy_(buffer)",
        location=buffer.location,
        evidence=fields_of(buffer, "collective", "backend", "shape", "strides", "harm"),
    )


def judge_unchecked(buffer: UnjudgedBuffer, setup: Setup) -> Findings:
    yield RULE.skipped(f"{buffer.collective} at {buffer.location} gets a strided tensor, and {buffer.reason}")
