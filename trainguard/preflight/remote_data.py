"""Reads only the first rows of data that would otherwise be downloaded whole.

A file that is one JSON array is still downloaded whole. A slice that starts at a percentage, such as `train[90%:]`,
cannot be read this way.
"""

import re
from pathlib import Path
from typing import Any

from trainguard.checks.data.readers.files.loading import FILE_LOADERS

MIN_ROWS = 100
"""At least this many are read, so that neither split is empty if a percentage is held out."""
_BATCH_ROWS = 20
# `train`, `train[:5%]`, `train[:500]` or `train[100:500]`. Where other slices begin depends on the whole split's size.
_SPLIT = re.compile(r"(?P<name>[\w.]+)(\[(0%|(?P<start>\d*)):(\d+%|(?P<stop>\d*))\])?")


class FirstRows:
    """Its `load` replaces `datasets.load_dataset`. Without a row limit, it behaves the same."""

    def __init__(self, rows: int | None = None) -> None:
        self.rows = rows and max(rows, MIN_ROWS)
        self.splits = {"train", "validation"}
        """The splits that the job reads. Others are left as streams."""
        self.size = 0
        """Rows are added until they hold this many bytes, for a job that joins its rows."""
        self.cut: list[str] = []
        """The datasets that were only partly read."""
        self._loaded: dict[str, Any] = {}

    def load(self, path: str, **options: Any) -> Any:
        import datasets
        from datasets.load import load_dataset  # `datasets.load_dataset` may be this very method.

        is_offline = datasets.config.HF_HUB_OFFLINE  # Then the rows come from the cache.
        if not self.rows or is_offline or options.get("streaming") or not _is_remote(path, options.get("data_files")):
            return load_dataset(path, **options)
        options = {name: value for name, value in sorted(options.items()) if value} | {"streaming": True}
        if (call := repr((path, options))) not in self._loaded:
            split = options.pop("split", None)
            streams = load_dataset(path, **options)
            if split:
                self._loaded[call] = self._head(_sliced(streams, split), path)
            else:
                self._loaded[call] = {
                    name: self._head(stream, path) if name in self.splits else stream
                    for name, stream in streams.items()
                }
        return self._loaded[call]

    def _head(self, stream: Any, path: str) -> Any:
        """Through Arrow, so that no image or sound is decoded."""
        import datasets
        import pyarrow as pa

        tables, rows, size = [], 0, 0
        for table in stream.with_format("arrow").iter(_BATCH_ROWS):
            if rows >= (self.rows or 0) and size >= self.size:
                self.cut.append(path)
                break
            tables.append(table)
            rows, size = rows + len(table), size + table.nbytes
        if not tables:
            return datasets.Dataset.from_dict({})
        whole = pa.concat_tables(tables, promote_options="permissive")
        return datasets.Dataset(whole, info=datasets.DatasetInfo(features=stream.features))


def _is_remote(path: str, data_files: Any) -> bool:
    return "://" in str(data_files) or not (path in FILE_LOADERS or Path(path).exists())


def _sliced(streams: dict[str, Any], split: str) -> Any:
    """Streaming supports neither slices nor sums of splits. The first rows of a sum are those of its first term."""
    if not (match := _SPLIT.fullmatch(split.partition("+")[0].strip())):
        raise ValueError(f"the rows of {split!r} cannot be found without the whole dataset; leave out --max-rows")
    if match["name"] not in streams:
        raise ValueError(f"there is no split {match['name']!r}, only {', '.join(streams)}")
    stream = streams[match["name"]]
    if match["stop"]:
        stream = stream.take(int(match["stop"]))
    return stream.skip(int(match["start"])) if match["start"] else stream
