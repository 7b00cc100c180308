"""After a step has gone wrong: finds where the first value that is not finite appears in the forward pass."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from trainguard.compat.models import is_sharded
from trainguard.compat.optimizers import local
from trainguard.facts.batch import Batch
from trainguard.facts.update import NonfiniteOrigin
from trainguard.inspection.gradients import nonfinite
from trainguard.probes.sandbox import copy_to, device_of, sandbox


def forward_origin(
    model: nn.Module, batch: Batch, run: Callable[[nn.Module, Any], Any], *owners: Any
) -> NonfiniteOrigin | None:
    for key, value in batch.values.items():
        if origin := _origin("input", key, value, batch):
            return origin
    if weights := nonfinite((name, local(parameter)) for name, parameter in model.named_parameters()):
        return NonfiniteOrigin("weight", weights[0])
    if is_sharded(model):
        return None
    found: list[NonfiniteOrigin] = []

    def look(path: str, module: nn.Module, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if not found and (origin := _origin("output", path, first, batch)):
            found.append(origin)

    # A pass that fails on the side only leaves the finding without a module.
    with suppress(Exception), sandbox(model, *owners), torch.no_grad():
        for path, module in model.named_modules():
            if path:
                module.register_forward_hook(partial(look, path))
        run(model, copy_to(batch.values, device_of(model)))
    return next(iter(found), None)


def fails_alone(model: nn.Module, batches: list[Batch], *owners: Any) -> list[Batch]:
    """The batches whose gradients are not finite on this replica, before those of other ranks are mixed in."""
    if is_sharded(model):
        return []
    failing, weights = [], [parameter for parameter in model.parameters() if parameter.requires_grad]
    for batch in batches:
        # Unlike `backward`, `grad` accumulates nothing, so DDP does not hear of it.
        with suppress(Exception), sandbox(model, *owners), torch.enable_grad():
            loss = model(**copy_to(batch.values, device_of(model)))["loss"]
            if nonfinite(("", gradient) for gradient in torch.autograd.grad(loss, weights, allow_unused=True)):
                failing.append(batch)
    return failing


def _origin(kind: str, name: str, value: Any, batch: Batch) -> NonfiniteOrigin | None:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return None
    # Masks hold minus infinity on purpose.
    masks = kind == "output" or "mask" in name
    bad = value.isnan() | value.isposinf() if masks else ~value.isfinite()
    if not bad.any():
        return None
    if value.shape[:1] != (len(batch.rows),):
        return NonfiniteOrigin(kind, name)
    flags = bad.reshape(len(batch.rows), -1).any(dim=1).tolist()
    return NonfiniteOrigin(kind, name, tuple(row for row, flag in zip(batch.rows, flags, strict=True) if flag))
