"""The tolerances with which sampled weights are compared."""

import pytest
import torch

from trainguard.verification import values

SAMPLE = torch.linspace(1.1, 1.9, 16)[None]


@pytest.mark.parametrize(
    ("dtype", "factor", "equal"),
    [
        (torch.float32, 1 + 5e-7, True),
        (torch.float32, 1 + 2e-6, False),
        (torch.bfloat16, 1 + 1 / 150, True),
        (torch.bfloat16, 1 + 1 / 110, False),
    ],
)
def test_equal_values(dtype, factor, equal):
    recorded = SAMPLE.to(dtype).float()
    assert values.same(recorded, recorded * factor).item() is equal


@pytest.mark.parametrize(("share", "merged"), [(1.015, True), (1.025, False)])
def test_a_merged_layer(share, merged):
    added = torch.full_like(SAMPLE, 0.3)
    assert values.is_merged(SAMPLE, SAMPLE + share * added, added).item() is merged
