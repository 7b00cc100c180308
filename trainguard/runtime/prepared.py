"""Finds a loop's model, optimizer and tokenizer among what `accelerator.prepare` has returned."""

import sys
from collections.abc import Iterable
from traceback import walk_stack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainguard.compat.torch_.loader import base_loader
from trainguard.inspection.setup import TrainingObjects, find_tokenizer

_CALLERS = 8


def loop_among(accelerator: Any, prepared: list[Any]) -> TrainingObjects | None:
    """The first model that one of the optimizers trains. Sharding may hide that, so a single pair is accepted."""
    nets = [part for part in prepared if isinstance(part, nn.Module)]
    optimizers = [part for part in prepared if isinstance(part, Optimizer)]
    for optimizer in optimizers:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for net in nets:
            if len(nets) == len(optimizers) == 1 or not held.isdisjoint(map(id, net.parameters())):
                return TrainingObjects(accelerator, net, optimizer, None)
    return None


def tokenizer_of(loaders: Iterable[Any]) -> Any | None:
    """A collator's tokenizer, or else the only tokenizer among the callers' local variables."""
    collators = (base.collate_fn for base in map(base_loader, loaders) if base is not None)
    if (found := find_tokenizer(*collators)) is not None:
        return found
    frames = [frame for frame, _ in walk_stack(sys._getframe())][:_CALLERS]
    values = [value for frame in frames for value in frame.f_locals.values()]
    known = {id(value): value for value in values if hasattr(type(value), "convert_ids_to_tokens")}
    return known.popitem()[1] if len(known) == 1 else None
