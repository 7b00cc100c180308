"""The token scan against its baselines: `python -m benchmarks.scan`."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainguard.inspection.arrow import scan_arrow

LENGTH, VOCABULARY, CHUNK = 1000, 50_000, 1000


def write(path: Path, tokens: int) -> Any:
    """A memory-mapped dataset with ids and labels, as `datasets` leaves it on disk."""
    ids = np.random.default_rng(0).integers(0, VOCABULARY, CHUNK * LENGTH, dtype=np.int32)
    labels = np.where(np.arange(len(ids)) % LENGTH < LENGTH // 3, -100, ids).astype(np.int64)
    offsets = pa.array(np.arange(CHUNK + 1, dtype=np.int32) * LENGTH)
    chunk = pa.record_batch([pa.ListArray.from_arrays(offsets, v) for v in (ids, labels)], ["input_ids", "labels"])
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, chunk.schema) as writer:
        for _ in range(tokens // len(ids)):
            writer.write_batch(chunk)
    return datasets.Dataset.from_file(str(path))


def scan(data: Any) -> None:
    assert scan_arrow(data, len(data), lambda column: VOCABULARY).tokens == len(data) * LENGTH


def min_max(data: Any) -> None:
    for column in data.data.table.columns:
        pc.min_max(pc.list_flatten(column))


def mapped(data: Any) -> None:
    def check(rows: dict[str, list[list[int]]]) -> None:
        assert all(min(row) >= -100 and max(row) < VOCABULARY for column in rows.values() for row in column)

    data.map(check, batched=True, load_from_cache_file=False)


def seconds(work: Callable[[Any], None], data: Any, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work(data)
        times.append(time.perf_counter() - started)
    return min(times)


def allocated(data: Any) -> float:
    """The peak of Python's and NumPy's allocations plus Arrow's, in MB. The mapped file is not allocated."""
    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    scan(data)
    peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    tracemalloc.stop()
    pa.set_memory_pool(default)
    return float(peak / 1e6)


def main() -> None:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        small, large = write(Path(folder, "small.arrow"), 10**7), write(Path(folder, "large.arrow"), 10**8)
        short, long = seconds(scan, small), seconds(scan, large)
        print(f"scan of 100 million tokens:   {long:.3f} s, {100 / long:,.0f} million tokens a second")
        print(f"  speed against min_max:      {seconds(min_max, large) / long:.2f}x")
        print(f"  speed against datasets.map: {seconds(mapped, small, 1) / short:.0f}x (10 million tokens)")
        print(f"  time against 10 million:    {long / short:.1f}x")
        print(f"  allocated:                  {allocated(large):.2f} MB, against {allocated(small):.2f} MB")


if __name__ == "__main__":
    main()
