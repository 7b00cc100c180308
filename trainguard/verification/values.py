"""Whether sampled values are the recorded ones. Each row of these matrices is the sample of one tensor."""

import torch

HALVES = (torch.bfloat16, torch.float16)
_ULP = 2**-7
"""The largest step between two bfloat16 numbers, as a share of their size."""


def same(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """For each row. Values that all fit into 16 bits may have been rounded to them."""
    close = torch.isclose(old, new, rtol=1e-6, atol=1e-9, equal_nan=True).all(1)
    return close | (_is_coarse(old, new) & torch.isclose(old, new, rtol=_ULP, atol=1e-7, equal_nan=True).all(1))


def is_cast_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return (_casts(old) == new).all(2).any(0)


def gaps(old: torch.Tensor, new: torch.Tensor, added: torch.Tensor | float = 0.0) -> torch.Tensor:
    """For each row, the summed difference between `old + added` and `new` that no cast explains.

    It distinguishes two steps whose weights are within rounding of each other.
    """
    forward = _casts((_casts(old) + added).flatten(0, 1)).view(-1, *new.shape) - new
    backward = _casts(new - added) - old
    return torch.cat([forward, backward]).abs().nan_to_num(0.0, 1e9).sum(2).amin(0)


def is_merged(base: torch.Tensor, new: torch.Tensor, added: torch.Tensor) -> torch.Tensor:
    """For each row, whether `new` is `base + added`. The tolerance is tighter if the total over all rows is off."""
    gap, size = gaps(base, new, added), added.abs().sum(1)
    rounding = torch.where(_is_coarse(base, new), _ULP, 1e-6) * (base.abs().maximum(new.abs())).sum(1)
    if gap.sum() > 0.02 * size.sum() + rounding.sum() / 2:
        return gap <= 0.02 * size + rounding / 2
    return gap <= 0.05 * size + rounding


def _casts(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values, *(values.to(dtype).float() for dtype in HALVES)])


def _is_coarse(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return (_casts(old)[1:] == old).all(2).any(0) | (_casts(new)[1:] == new).all(2).any(0)
