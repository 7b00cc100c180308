"""Reads losses, gradients and samples of weights, with as few transfers from the device as possible."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from trainguard.compat import models
from trainguard.compat.optimizers import local, was_loaded
from trainguard.facts.update import Movement

Named = list[tuple[str, nn.Parameter]]

SAMPLED_TENSORS, SAMPLED_ELEMENTS = 256, 64
# Norm weights start out all equal. Pretraining spreads them by tenths, and a few steps of a toy run by thousandths.
TRAINED_SPREAD = 0.02


def read_together(scalars: list[torch.Tensor], vector: torch.Tensor | None = None) -> list[float]:
    """The scalars and then the vector, in one read."""
    try:
        values = torch.stack(scalars)
    except RuntimeError:  # They are on several devices.
        values = torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
    return (values if vector is None else torch.cat([values, vector.to(values.device)])).tolist()


def trainable(model: nn.Module) -> Named:
    return [(name, p) for name, p in models.unwrapped(model).named_parameters() if p.requires_grad]


def gradient_of(parameter: nn.Parameter) -> torch.Tensor | None:
    if (gradient := parameter.grad) is None:
        return None
    return gradient.coalesce().values() if gradient.is_sparse else local(gradient)


def local_norm(parameters: Named) -> torch.Tensor | None:
    gradients = [gradient for _, p in parameters if (gradient := gradient_of(p)) is not None]
    return nn.utils.get_total_norm(gradients) if gradients else None


def shared_norm(norm: Any, parameters: Named) -> torch.Tensor:
    """A norm that clipping returned. Of a sharded one this rank has a part, but clipping has spread a NaN to all."""
    if not models.is_dtensor(norm):
        return norm
    for _, parameter in parameters:
        if (gradient := gradient_of(parameter)) is not None and gradient.numel():
            return local(norm) + 0 * gradient[(0,) * gradient.ndim]
    return local(norm)


def nonfinite(tensors: Iterable[tuple[str, torch.Tensor | None]]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity. It reads each one, so it is for after a failure."""
    floats = ((name, t) for name, t in tensors if t is not None and t.is_floating_point() and t.element_size() > 1)
    return [name for name, tensor in floats if not tensor.is_meta and not _is_finite(tensor)]


def _is_finite(tensor: torch.Tensor) -> bool:
    """The extremes keep a NaN, and need no memory of the tensor's size."""
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    return not values.numel() or bool(torch.stack([values.amin(), values.amax()]).isfinite().all())


def nonfinite_gradients(parameters: Named) -> list[str]:
    return nonfinite((name, gradient_of(parameter)) for name, parameter in parameters)


def top_rate(optimizer: Any, key: str = "lr") -> float | None:
    """The highest learning rate of any group, or None if the optimizer sets its own."""
    rates = [group.get(key) for group in getattr(optimizer, "param_groups", ())]
    return max(rates, default=None) if all(isinstance(rate, float | int) for rate in rates) else None


def is_pretrained_language_model(model: nn.Module) -> bool:
    """Whether the head was loaded from a checkpoint that has seen real training."""
    base = models.without_adapters(model)
    head = models.active_layer(base.get_output_embeddings())
    return was_loaded(getattr(head, "weight", None)) and (norm_spread(base) or 0) > TRAINED_SPREAD


def norm_spread(model: nn.Module) -> float | None:
    """How far the weights of its last norms differ among themselves. It is 0 until they have been trained."""
    scales = [local(p) for name, p in model.named_parameters() if p.ndim == 1 and name.endswith("weight")]
    spreads = [scale.float().std() for scale in scales[-8:] if scale.numel() > 1 and not scale.is_meta]
    return max(read_together(spreads)) if spreads else None


class WeightSamples:
    """Follows a few evenly spaced elements of each parameter through single updates."""

    def __init__(self, parameters: Named) -> None:
        plain = [(name, p) for name, p in parameters if _can_sample(local(p))]
        self._parameters = plain[:: len(plain) // (SAMPLED_TENSORS + 1) + 1]
        self._counts = np.zeros((len(self._parameters), 2), int)
        self._taken: list[int] = []
        self._sizes: list[int] = []
        self._before: tuple[torch.Tensor, torch.Tensor] | None = None

    def before(self) -> None:
        gradients = {i: local(p.grad) for i, (_, p) in enumerate(self._parameters) if _has_matching_gradient(p)}
        self._taken = [i for i, gradient in gradients.items() if _can_sample(gradient)]
        if self._taken:
            samples = [_sample(gradients[i]) for i in self._taken]
            self._sizes = [len(sample) for sample in samples]
            self._before = self._weights(), _join(samples) != 0

    def after(self) -> torch.Tensor | None:
        """On the device, for each element: 0 if it had no gradient, 1 if it stayed as it was, and 2 if it moved."""
        if self._before is None:
            return None
        (weights, pushed), self._before = self._before, None
        return pushed * (1 + (self._weights() != weights))

    def add(self, outcomes: Sequence[float]) -> None:
        """Count what `after` returned, once it has been read."""
        values, starts = np.asarray(outcomes), np.cumsum([0, *self._sizes[:-1]])
        self._counts[self._taken] += np.add.reduceat(np.stack([values > 0, values > 1], 1).astype(int), starts)

    def values(self) -> list[torch.Tensor]:
        """Copies, on the device."""
        now = (local(parameter) for _, parameter in self._parameters)
        return [_sample(tensor).to(torch.float32, copy=True) for tensor in now if _can_sample(tensor)]

    def movements(self) -> tuple[Movement, ...]:
        return tuple(
            Movement(name, p.numel(), str(p.dtype).removeprefix("torch."), int(pushed), int(moved))
            for (name, p), (pushed, moved) in zip(self._parameters, self._counts, strict=True)
            if pushed
        )

    def _weights(self) -> torch.Tensor:
        return _join([_sample(local(self._parameters[i][1])) for i in self._taken])


def _has_matching_gradient(parameter: nn.Parameter) -> bool:
    """The gradient of a tensor-parallel weight may be cut in another way than the weight, or not at all."""
    gradient = parameter.grad
    return gradient is not None and getattr(gradient, "placements", None) == getattr(parameter, "placements", None)


def _can_sample(tensor: torch.Tensor) -> bool:
    dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return dense and tensor.numel() > 0 and tensor.is_floating_point() and tensor.is_contiguous()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    # An odd stride does not stay in one column of a matrix whose width is even.
    return tensor.view(-1)[:: (tensor.numel() - 1) // SAMPLED_ELEMENTS + 1 | 1]


def _join(samples: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([sample.to(samples[0].device) for sample in samples])
