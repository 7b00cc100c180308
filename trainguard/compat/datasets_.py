"""What loading and reading a dataset needs beyond the documented interface of `datasets`.

`datasets` is not imported here, since the check of a Trainer that does not use it should not wait for it.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np

STREAM_ROWS = 1000
# How datasets 4.x and 5.x, and their parsers, report that there are no rows, in place of returning an empty split.
_NO_ROWS = ("corresponds to no data", "No columns to parse", "Please pass `features` or at least one example")


def loading_with(load: Callable[..., Any]) -> AbstractContextManager[Any]:
    """In the block, this function replaces `datasets.load_dataset`."""
    return mock.patch("datasets.load_dataset", load)


def no_download_count() -> AbstractContextManager[Any]:
    """Suppresses the request that counts a download, which datasets 4.x sends for local files too."""
    return mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False, create=True)


def means_no_rows(error: BaseException) -> bool:
    if isinstance(error, StopIteration) or any(phrase in str(error) for phrase in _NO_ROWS):
        return True
    return error.__cause__ is not None and means_no_rows(error.__cause__)


def is_arrow(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_plain_arrow(dataset: Any) -> bool:
    """Whether each read returns a new copy of the stored row, with no custom subclass or transform."""
    return is_arrow(dataset) and type(dataset) is sys.modules["datasets"].Dataset and dataset.format["type"] != "custom"


def rows_of(dataset: Any, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    """The rows, with those of the columns that exist. For a streaming dataset, only the first rows."""
    if not is_arrow(dataset):
        yield from ({name: row[name] for name in columns if name in row} for row in islice(dataset, STREAM_ROWS))
    elif present := [name for name in columns if name in dataset.column_names]:
        for batch in dataset.select_columns(present).iter(256):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def storage_of(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """The Arrow table and, after `select`, `filter` or `shuffle`, the table index of each row of the dataset."""
    indices = dataset._indices  # Private in datasets 4.0 to 5.2.
    return dataset.data.table, None if indices is None else indices.column(0).to_numpy()


def gathered(dataset: Any, places: list[int]) -> Any:
    """These rows of the Arrow table. Arrow's own `take` would first join the chunks of each column in memory."""
    return dataset.data.fast_gather(places)
