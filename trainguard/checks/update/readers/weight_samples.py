"""Follows a few evenly spaced elements of each parameter. The samples are kept on the host."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from trainguard.checks.update.facts.weights import Movement
from trainguard.checks.update.readers.gradients import NamedParameters
from trainguard.compat.optimizers import local
from trainguard.compat.shards import full_size, local_shard
from trainguard.compat.torch_.host_copy import HostCopy

SAMPLED_TENSORS, SAMPLED_ELEMENTS = 256, 64

PartOf = Callable[[nn.Parameter], torch.Tensor | None]


@dataclass
class _Update:
    indices: list[int]
    sizes: list[int]
    gradients: HostCopy
    before: HostCopy


def _local_gradient(parameter: nn.Parameter) -> torch.Tensor | None:
    """The gradient of a tensor-parallel weight may be sharded differently from the weight, or not at all."""
    if (gradient := parameter.grad) is None or hasattr(parameter, "ds_id"):
        return None
    return local(gradient) if getattr(gradient, "placements", None) == getattr(parameter, "placements", None) else None


class WeightSamples:
    """Counts which elements single updates change, without waiting for the device.

    `weight_of` and `gradient_of` give this rank's part of what the optimizer updates for a parameter.
    """

    def __init__(
        self, parameters: NamedParameters, weight_of: PartOf = local_shard, gradient_of: PartOf = _local_gradient
    ) -> None:
        self._weight_of, self._gradient_of = weight_of, gradient_of
        self._parameters = _chosen(parameters, weight_of)
        self._counts = np.zeros((len(self._parameters), 2), int)
        self._begun: list[_Update] = []
        self._ended: list[tuple[_Update, HostCopy]] = []

    def before(self, *, same_update: bool = False) -> None:
        """If the gradients of an update come group by group, call it for each group."""
        if not same_update:
            self._begun = []
        taken = {index for update in self._begun for index in update.indices}
        gradients = {i: self._gradient_of(p) for i, (_, p, _) in enumerate(self._parameters) if i not in taken}
        if samples := {i: _sample(each) for i, each in gradients.items() if each is not None and _can_sample(each)}:
            sizes = [len(sample) for sample in samples.values()]
            self._begun.append(_Update(list(samples), sizes, _joined(samples.values()), self._weights(samples)))

    def after(self) -> None:
        begun, self._begun = self._begun, []
        self._ended += [(update, self._weights(update.indices)) for update in begun]

    def unread(self) -> torch.Tensor | None:
        """For each element: 0 if it had no gradient, 1 if it stayed the same, 2 if it changed. Call it a step later."""
        self._ended = [(update, after) for update, after in self._ended if len(after.get()) == sum(update.sizes)]
        parts = [(u.gradients.get() != 0) * (1 + (after.get() != u.before.get())) for u, after in self._ended]
        return torch.cat([part.to(parts[0].device) for part in parts]) if parts else None

    def add(self, outcomes: Sequence[float]) -> None:
        """Count what `unread` returned, once it has been read."""
        ended, self._ended = self._ended, []
        indices = [index for update, _ in ended for index in update.indices]
        values, starts = np.asarray(outcomes), np.cumsum([0, *(size for update, _ in ended for size in update.sizes)])
        flags = np.stack([values > 0, values > 1], 1).astype(int)
        np.add.at(self._counts, indices, np.add.reduceat(flags, starts[:-1]))

    def movements(self) -> tuple[Movement, ...]:
        """For the parameters whose samples have had a gradient."""
        return tuple(
            Movement(name, full_size(p), str(dtype).removeprefix("torch."), int(with_gradient), int(moved))
            for (name, p, dtype), (with_gradient, moved) in zip(self._parameters, self._counts, strict=True)
            if with_gradient
        )

    def _weights(self, indices: Iterable[int]) -> HostCopy:
        parts = (self._weight_of(self._parameters[index][1]) for index in indices)
        return _joined([_sample(part) for part in parts if part is not None] or [torch.empty(0, device="cpu")])


class WeightSnapshot:
    """Samples of the weights at one moment, to compare with later. Both steps wait for the device."""

    def __init__(self, parameters: NamedParameters) -> None:
        self._parameters = [parameter for _, parameter, _ in _chosen(parameters, local_shard)]
        self._initial = self._values()

    def distances(self) -> list[float]:
        """The root mean square change of each parameter. Empty if the samples can no longer be compared."""
        now = self._values()
        if list(map(len, now)) != list(map(len, self._initial)):
            return []
        return [(new - old).square().mean().sqrt().item() for new, old in zip(now, self._initial, strict=True)]

    def _values(self) -> list[torch.Tensor]:
        if not (samples := [_sample(part) for part in map(local_shard, self._parameters) if _can_sample(part)]):
            return []
        return list(_joined(samples).get().to("cpu", torch.float32, copy=True).split(list(map(len, samples))))


def merged(of_ranks: Iterable[Iterable[Movement]]) -> tuple[Movement, ...]:
    found: dict[str, Movement] = {}
    for each in (each for movements in of_ranks for each in movements):
        known = found.get(each.name) or replace(each, with_gradient=0, moved=0)
        found[each.name] = replace(
            known, with_gradient=known.with_gradient + each.with_gradient, moved=known.moved + each.moved
        )
    return tuple(found.values())


def _chosen(parameters: NamedParameters, weight_of: PartOf) -> list[tuple[str, nn.Parameter, torch.dtype]]:
    plain = [(name, p, part.dtype) for name, p in parameters if _can_sample(part := weight_of(p)) and part is not None]
    return plain[:: len(plain) // (SAMPLED_TENSORS + 1) + 1]


def _can_sample(tensor: torch.Tensor | None) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    return tensor.numel() > 0 and tensor.is_floating_point() and tensor.is_contiguous()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    # An odd stride does not stay in one column of a matrix whose width is even.
    return tensor.view(-1)[:: (tensor.numel() - 1) // SAMPLED_ELEMENTS + 1 | 1]


def _joined(samples: Iterable[torch.Tensor]) -> HostCopy:
    first, *others = samples
    return HostCopy(torch.cat([first, *(sample.to(first.device) for sample in others)]))
