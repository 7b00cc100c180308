"""What loading a data set needs beyond the documented interface of `datasets`."""

from typing import Any
from unittest import mock

import datasets

# How datasets 4.x and 5.x, and their parsers, say that there are no rows. Goes when they return an empty split.
_NO_ROWS = ("corresponds to no data", "No columns to parse", "Please pass `features` or at least one example")


def load_dataset(path: str, **options: Any) -> Any:
    """`datasets.load_dataset` without the request that counts a download, which 4.x sends for local files too."""
    with mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, create=True):
        return datasets.load_dataset(path, **options)


def means_no_rows(error: BaseException) -> bool:
    if isinstance(error, StopIteration) or any(phrase in str(error) for phrase in _NO_ROWS):
        return True
    return error.__cause__ is not None and means_no_rows(error.__cause__)
