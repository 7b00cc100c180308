"""The Arrow table under a `datasets.Dataset`. Needed while its index mapping is private (datasets 4.0 to 5.2)."""

from typing import Any

import numpy as np


def storage_of(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """The table, and after `select`, `filter` or `shuffle`, the table's row behind each row of the data set."""
    indices = dataset._indices
    return dataset.data.table, None if indices is None else indices.column(0).to_numpy()
