"""Adapts TRL's chunked log-probability loss to a memory estimate. Only for a forked child."""

import sys

from trainguard.compat.patcher import Patcher

_MODULE = "trl.kernels.chunked_logprob"


def skip_in_place_kernels(patcher: Patcher, *, triton: bool) -> None:
    """On a GPU these work in place, so they allocate nothing."""
    if module := sys.modules.get(_MODULE):
        for name in ("_forward_tile", "_backward_tile", "_addmm_fp32") if triton else ("_addmm_fp32",):
            patcher.wrap(module, name, lambda *_, **__: None)


def shorten_loops() -> None:
    """Every iteration allocates the same, so two iterations of each loop give the peak."""
    if module := sys.modules.get(_MODULE):
        vars(module)["range"] = lambda *bounds: range(*bounds)[:2]
