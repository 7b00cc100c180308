"""A column's range is read from the tensor's memory, so it is compared with torch's result for every layout."""

import pytest
import torch

from trainguard.inspection.batch import INTEGERS, batch_facts


class Tagged(torch.Tensor):
    pass


LAYOUTS = {
    "whole": lambda table: table,
    "inner rows": lambda table: table[2:4],
    "one element": lambda table: table[3, 3],
    "inner columns": lambda table: table[:, 2:4],
    "transposed": lambda table: table.T,
    "broadcast": lambda table: table[2].expand(5, -1),
    "subclass": lambda table: table[2:4].as_subclass(Tagged),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_the_range_is_that_of_the_tensors_elements_only(dtype, layout):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    for _ in range(20):
        ids = LAYOUTS[layout](torch.randint(limits.min, limits.max, (6, 7), generator=generator, dtype=dtype))
        column = batch_facts({"input_ids": ids}).columns["input_ids"]
        assert (column.low, column.high) == (min(int(ids.min()), 0), int(ids.max()))
        assert ids.untyped_storage().resizable()
