"""Two causes of "tokens must have 4 dimensions". Needs a C++ compiler. Run: python -m examples.rotary_kernel"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from examples import extension, toy
from trainguard import TrainGuardError, layout

HEADS = 2


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, positions: torch.Tensor, kernel: Callable[..., None]) -> torch.Tensor:
        ctx.positions, ctx.kernel = positions, kernel
        tokens = tokens.clone()
        kernel(tokens, positions)
        return tokens

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        tokens = gradient.clone(memory_format=torch.contiguous_format)
        ctx.kernel(tokens, ctx.positions, -1)
        return tokens, None, None


class Rotary(nn.Module):
    """Lays the sequence out on a grid that is three wide."""

    def __init__(self, kernel: Callable[..., None], *, split_heads: bool = True) -> None:
        super().__init__()
        self.kernel, self.split_heads = kernel, split_heads

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        steps = torch.arange(x.shape[1], device=x.device)
        positions = torch.stack([steps // 3, steps % 3], dim=-1).repeat(len(x), 1, 1)
        tokens = x.unflatten(2, (HEADS, -1)) if self.split_heads else x
        return Rotate.apply(tokens, positions, self.kernel).flatten(2)


def with_contract(kernel: Callable[..., None]) -> Callable[..., None]:
    return layout.contract(
        kernel,
        inputs={"tokens": "B N H D", "positions": "B N 2"},
        contiguous=("tokens", "positions"),
        dtypes={"tokens": torch.float32, "positions": torch.int64},
    )


def main() -> None:
    fresh, stale = (extension.load(extension.build(extension.ROTARY, stale=old)).rope_2d for old in (False, True))
    toy.compare("The caller does not split the heads", lambda: Rotary(fresh, split_heads=False))
    toy.compare("The caller is right, and the extension was built against other headers", lambda: Rotary(stale))
    toy.compare("The caller is right, and the extension was rebuilt", lambda: Rotary(fresh))
    print("\n== A contract tells the two apart without a Trainer")
    for layer in (Rotary(with_contract(fresh), split_heads=False), Rotary(with_contract(stale))):
        try:
            layer(torch.ones(4, 6, toy.WIDTH))
        except TrainGuardError as error:
            print(error)


if __name__ == "__main__":
    main()
