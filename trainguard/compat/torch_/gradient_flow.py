"""Where gradients go: private parts of autograd (torch 2.6 to 2.13) and of accelerate (1.x)."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction


def may_reach_weights(loss: torch.Tensor, held: Container[int]) -> bool:
    """False only if no gradient of the loss can arrive at a parameter, or at a tensor whose id is in `held`.

    A function written in Python and a hook can start a backward pass of their own, so they may reach anything.
    """

    def counts(leaf: torch.Tensor) -> bool:
        return isinstance(leaf, nn.Parameter) or id(leaf) in held or bool(leaf._backward_hooks)

    if not loss.requires_grad:
        return False
    if counts(loss):
        return True
    pending: list[Any] = [loss.grad_fn]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if isinstance(node, BackwardCFunction) or (hasattr(node, "variable") and counts(node.variable)):
                return True
            pending.extend(source for source, _ in node.next_functions)
    return False


def steps_in_backward(parameter: torch.Tensor) -> bool:
    """Layer-wise optimizers update a parameter from such a hook."""
    return bool(getattr(parameter, "_post_accumulate_grad_hooks", None))


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(getattr(accelerator, "_optimizers", ()))
