"""The layers that Transformers takes from the hub for CUDA, in plain torch. Like those, they need the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .fused import fused  # As a part of the kernel's own package.


def _on_device(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
    return tensor


def _rotated(states: Tensor) -> Tensor:
    first, second = states.chunk(2, -1)
    return torch.cat([-second, first], -1)


class LigerRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        def normalise(states: Tensor, weight: Tensor) -> Tensor:
            wide = states.float()
            wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
            return (weight * wide.to(states.dtype)).to(states.dtype)

        return fused(normalise, _on_device(hidden_states), self.weight)


class Silu(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(_on_device(input))


class Gelu(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(_on_device(input))


class NewGELU(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(_on_device(input), approximate="tanh")


class GeluTanh(NewGELU):
    pass


class FastGELU(NewGELU):
    pass


class QuickGELU(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return fused(lambda values: values * torch.sigmoid(1.702 * values), _on_device(input))


class apply_rotary_transformers(nn.Module):
    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return _on_device(q) * cos + _rotated(q) * sin, k * cos + _rotated(k) * sin
