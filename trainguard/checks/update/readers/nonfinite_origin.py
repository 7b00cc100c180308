"""Runs a batch again to find where a NaN or infinite value comes from."""

from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from typing import Any

import torch
from torch import nn

from trainguard.checks.update.facts.nonfinite import NonfiniteOrigin
from trainguard.checks.update.readers import gradients
from trainguard.compat.models import device_of, hookable
from trainguard.compat.optimizers import local
from trainguard.core.facts.batch import Batch
from trainguard.inspection.batch import copy_to
from trainguard.isolation.dry_run import Unavailable, user_code
from trainguard.probes.model_dry_run import ModelDryRun, Subject
from trainguard.probes.traced_pass import Halt


def forward_origin(dry_run: ModelDryRun, batch: Batch, *, stops: bool) -> NonfiniteOrigin | None:
    """Where the first value that is not finite appears in the forward pass."""
    inputs = copy_to(batch.values)
    for key, value in inputs.items():
        if origin := _origin_in("input", key, value, batch):
            return origin
    if weights := gradients.nonfinite((name, local(parameter)) for name, parameter in dry_run.model.named_parameters()):
        return NonfiniteOrigin("weight", weights[0])

    def experiment(subject: Subject) -> NonfiniteOrigin | None:
        found: list[NonfiniteOrigin] = []

        def look(path: str, module: nn.Module, args: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            if origin := _origin_in("output", path, first, batch):
                found.append(origin)
                raise Halt

        allowed = hookable(subject.model)
        with ExitStack() as hooks, suppress(Halt), torch.no_grad():
            for path, module in subject.model.named_modules():
                if path and module in allowed:
                    hooks.enter_context(module.register_forward_hook(partial(look, path)))
            subject.loss(copy_to(inputs, device_of(subject.model)))
        return next(iter(found), None)

    with suppress(Unavailable):  # That only leaves the finding without a module.
        return dry_run.run_before_stopping(experiment, batch, stops=stops)
    return None


def fails_alone(dry_run: ModelDryRun, batches: list[Batch], *, stops: bool) -> list[Batch]:
    """The batches whose gradients are not finite on this replica, before those of other ranks are mixed in."""
    if not batches:
        return []
    everything = [copy_to(batch.values) for batch in batches]

    def fails(subject: Subject, inputs: Any) -> bool:
        weights = [parameter for parameter in subject.model.parameters() if parameter.requires_grad]
        extremes: list[torch.Tensor] = []

        def note(gradient: torch.Tensor) -> torch.Tensor:
            """What it returns takes no memory, so that there is no second set of gradients."""
            if gradient.is_sparse or not gradient.numel():
                return gradient
            extremes.append(torch.stack(gradient.aminmax()).cpu())
            return gradient.new_zeros(()).expand_as(gradient)

        # Unlike `backward`, `grad` accumulates nothing, so DDP does not notice it.
        with ExitStack() as hooks, user_code(), torch.enable_grad():
            for weight in weights:
                hooks.enter_context(weight.register_hook(note))
            loss = subject.call(copy_to(inputs, device_of(subject.model)))["loss"]
            found = torch.autograd.grad(loss, weights, allow_unused=True)
        sparse = [gradient for gradient in found if gradient is not None and gradient.is_sparse]
        return bool(gradients.nonfinite(("", each) for each in (*extremes, *sparse)))

    with suppress(Unavailable):
        largest = max(batches, key=dry_run.work_of)
        failing = dry_run.run_before_stopping(lambda it: [fails(it, x) for x in everything], largest, stops=stops)
        return [batch for batch, failed in zip(batches, failing, strict=True) if failed]
    return []


def _origin_in(kind: str, name: str, value: Any, batch: Batch) -> NonfiniteOrigin | None:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return None
    has_rows = value.shape[:1] == (len(batch.rows),)
    # Reductions keep a NaN, and need no memory of the tensor's size.
    rows = value if has_rows else value[None]
    axes = tuple(range(1, rows.ndim + 1))
    bad = ~(rows[..., None].amax(axes) < inf)
    if kind != "output" and "mask" not in name:  # Masks hold minus infinity on purpose.
        bad |= rows[..., None].amin(axes).isneginf()
    if not any(flags := bad.tolist()):
        return None
    if not has_rows:
        return NonfiniteOrigin(kind, name)
    return NonfiniteOrigin(kind, name, tuple(row for row, flag in zip(batch.rows, flags, strict=True) if flag))
