"""A `view` of the queries fails once there are KV groups. Run: python -m examples.grouped_query_view"""

import torch
from torch import nn

from examples import toy

HEADS, HEAD_DIM = 4, 4


class Attention(nn.Module):
    def __init__(self, groups: int, *, fixed: bool = False) -> None:
        super().__init__()
        self.groups, self.fixed = groups, fixed
        self.qkv = nn.Linear(toy.WIDTH, (HEADS + 2 * groups) * HEAD_DIM)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        mixed = self.qkv(x).view(batch, length, self.groups, -1)
        query, key, value = mixed.split([HEADS // self.groups * HEAD_DIM, HEAD_DIM, HEAD_DIM], dim=3)
        shape = (batch, length, HEADS, HEAD_DIM)
        query = query.reshape(shape) if self.fixed else query.view(shape)  # The fault is the view.
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return x + heads.transpose(1, 2).flatten(2)


def main() -> None:
    toy.compare("As many KV groups as heads: the view is legal", lambda: Attention(groups=4))
    toy.compare("Two KV groups", lambda: Attention(groups=2))
    toy.compare("Two KV groups, with reshape", lambda: Attention(groups=2, fixed=True))


if __name__ == "__main__":
    main()
