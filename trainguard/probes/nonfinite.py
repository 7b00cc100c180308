"""After a step has gone wrong: finds where the first value that is not finite appears in the forward pass."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from trainguard.compat.models import device_of, hookable
from trainguard.compat.optimizers import local
from trainguard.facts.batch import Batch
from trainguard.facts.update import NonfiniteOrigin
from trainguard.inspection.batch import copy_to
from trainguard.inspection.gradients import nonfinite
from trainguard.isolation.confinement import Refused
from trainguard.isolation.dry_run import Unavailable, user_code
from trainguard.probes.model_dry_run import ModelDryRun, Subject


def forward_origin(dry_run: ModelDryRun, batch: Batch, *, stops: bool) -> NonfiniteOrigin | None:
    for key, value in batch.values.items():
        if origin := _origin("input", key, value, batch):
            return origin
    if weights := nonfinite((name, local(parameter)) for name, parameter in dry_run.model.named_parameters()):
        return NonfiniteOrigin("weight", weights[0])
    inputs = copy_to(batch.values)

    def experiment(subject: Subject) -> NonfiniteOrigin | None:
        found: list[NonfiniteOrigin] = []

        def look(path: str, module: nn.Module, args: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            if not found and (origin := _origin("output", path, first, batch)):
                found.append(origin)

        allowed = hookable(subject.model)
        with ExitStack() as hooks, suppress(Unavailable, Refused), torch.no_grad():
            for path, module in subject.model.named_modules():
                if path and module in allowed:
                    hooks.enter_context(module.register_forward_hook(partial(look, path)))
            subject.loss(copy_to(inputs, device_of(subject.model)))
        return next(iter(found), None)

    with suppress(Unavailable):  # That only leaves the finding without a module.
        return dry_run.run_before_stopping(experiment, stops=stops)
    return None


def fails_alone(dry_run: ModelDryRun, batches: list[Batch], *, stops: bool) -> list[Batch]:
    """The batches whose gradients are not finite on this replica, before those of other ranks are mixed in."""
    everything = [copy_to(batch.values) for batch in batches]

    def fails(subject: Subject, inputs: Any) -> bool:
        weights = [parameter for parameter in subject.model.parameters() if parameter.requires_grad]
        # Unlike `backward`, `grad` accumulates nothing, so DDP does not hear of it.
        with user_code(), torch.enable_grad():
            loss = subject.call(copy_to(inputs, device_of(subject.model)))["loss"]
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return bool(nonfinite(("", gradient) for gradient in gradients))

    with suppress(Unavailable):
        failing = dry_run.run_before_stopping(lambda subject: [fails(subject, x) for x in everything], stops=stops)
        return [batch for batch, failed in zip(batches, failing, strict=True) if failed]
    return []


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
