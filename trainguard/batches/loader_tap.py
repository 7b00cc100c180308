"""Matches each batch of one pass over a loader with the facts that were recorded while it was built.

Nothing is added to a batch. Its `CollatedBatch` waits in a queue until the trainer takes the batch. With a
*transparent* loader the two are paired by their order, and the batch was measured before it went to the device. With
any other loader the batch is measured when it arrives, since user code may have changed, dropped or reordered it.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from trainguard.batches.collate import CollatedBatch, Collation
from trainguard.batches.fetcher import FromWorker, GuardedFetcher, WorkerSetup
from trainguard.checks.batch.facts import BuildFailure
from trainguard.compat.ownership import user_method
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_ import loader as compat
from trainguard.core.facts.batch import Batch
from trainguard.inspection.source import causes

_MAX_WAITING = 4096
_REMEMBERED_BATCHES, _SAMPLED_ELEMENTS = 16, 256

_started_loaders: weakref.WeakSet[Any] = weakref.WeakSet()
"""The loaders that have begun a pass. Only a loader's first pass gets the slower checks of its first batches."""


class LoaderTap:
    """Create it before the loader's iteration begins. Then call `take` in place of `next`, or `claim` after it."""

    def __init__(self, loader: Any | None, on_built: Callable[[CollatedBatch], bool] | None = None) -> None:
        """`on_built` is offered each batch as the loader builds it, and returns whether it has handled it."""
        self.transparent = compat.is_transparent(loader)
        self._width = compat.dispatch_width(loader)
        self.dispatched = self._width is not None
        self._to_skip = compat.skipped_batches(loader) * (self._width or 1) if self.transparent else 0
        self._on_built = on_built
        self._waiting: deque[CollatedBatch] = deque(maxlen=_MAX_WAITING)
        self._recent: deque[tuple[torch.Tensor, tuple[int, ...], tuple[int, ...]]] = deque(maxlen=_REMEMBERED_BATCHES)
        self._arrivals = Collation(None)
        self._taking = self._closed = self._paired = False
        self._patcher = Patcher()
        self._bases = list(compat.loaders_in(loader))
        for base in self._bases:
            if isinstance(
                receiver := getattr(compat.persistent_iterator(base), compat.NEXT_FROM_WORKERS, None), _WorkerReceiver
            ):
                receiver.tap = self
            compat.wrap_iterator_creation(self._patcher, base, partial(self._create_iterator, base))

    def take(self, iterator: Iterator[Any]) -> CollatedBatch | None:
        """The next batch, or None at the end."""
        self._taking = True
        try:
            if not self.transparent:
                return self._match(self._arrivals.build(lambda _, source: next(source), iterator))
            return self.claim(next(iterator))
        except StopIteration:
            return next((collated for collated in self._waiting if collated.error and self.transparent), None)
        finally:
            self._taking = False

    def claim(self, inputs: Any, *, in_order: bool = True) -> CollatedBatch:
        """The `CollatedBatch` for a batch that the loader has returned."""
        if not (self.transparent and in_order and (self._waiting or self._width)):
            arrived = self._arrivals.build(lambda _, source: source, inputs)
            return arrived if self._paired else self._match(arrived)  # Waiting batches belong to later steps.
        self._paired = True
        if self._width is None:
            collated = self._waiting.popleft()
            collated.inputs = inputs
            return collated
        parts = [self._waiting.popleft() for _ in range(min(self._width, len(self._waiting)))]
        joined = CollatedBatch()
        joined.inputs, joined.facts = inputs, tuple(fact for part in parts for fact in part.facts)
        joined.error = next((part.error for part in parts if part.error is not None), None)
        joined.shared_rows = tuple(row for part in parts if part.batch for row in part.batch.rows)
        joined.saw_rows = True  # By rank 0, which loads for all.
        joined.batch = parts[0].batch if len(parts) == 1 and not torch.distributed.is_initialized() else None
        return joined

    def failure(self, error: BaseException) -> CollatedBatch | None:
        """The batch whose building raised this exception, or the one that it stems from."""
        raised = list(causes(error))
        return next((c for c in self._waiting if any(c.error is cause for cause in raised)), None)

    def builder(self) -> Callable[[list[int]], Any] | None:
        """Rebuilds the batch for given rows in a dry run. None if the loader may also change batches."""
        if not (self.transparent and self._bases):
            return None
        return compat.new_fetcher(self._bases[0].dataset, self._bases[0].collate_fn).fetch

    def close(self) -> None:
        """Persistent workers keep their last tap alive, so it drops its references to the loader and the guard."""
        self._closed, self._bases, self._on_built = True, [], None
        self._patcher.undo()
        self._waiting.clear()

    def receive(self, collated: CollatedBatch) -> Any:
        """Called with each batch on its way from the fetcher to the loader."""
        if self._to_skip and collated.error is None:
            self._to_skip -= 1
        elif not self._closed and not (self._on_built and self._on_built(collated)):
            self._waiting.append(collated)
        if collated.error is None:
            inputs, collated.inputs = collated.inputs, None
            return inputs
        # accelerate reads a batch ahead, so raising here would blame the step before, and only on this rank. If no
        # user code could catch the exception, the stream ends instead, and `take` delivers the failure.
        raise StopIteration if self._taking and self.transparent else collated.error

    def _match(self, arrived: CollatedBatch) -> CollatedBatch:
        if arrived.error is not None:
            # Only a failure inside a fetcher is a data fault, and only if the loader has not swallowed it.
            known = self.failure(arrived.error)
            arrived.facts = known.facts if known else tuple(f for f in arrived.facts if not isinstance(f, BuildFailure))
            return arrived
        while self._waiting:
            if (earlier := self._waiting.popleft()).error is None:
                arrived.facts, arrived.saw_rows = earlier.facts + arrived.facts, earlier.saw_rows
                if earlier.batch is not None and earlier.batch.values:
                    self._recent.append((_fingerprint(earlier.batch), earlier.batch.rows, earlier.batch.offsets))
        if self._recent and (batch := arrived.batch) is not None and batch.values:
            fingerprint = _fingerprint(batch)
            for built, rows, offsets in reversed(self._recent):
                if torch.equal(fingerprint, built):
                    batch.rows, batch.offsets = rows, offsets
                    break
        return arrived

    def _create_iterator(self, base: Any, create: Callable[[], Any]) -> Any:
        if self._paired:
            return create()  # The pass is under way, so other code is reading the loader, such as a callback.
        first_pass = base not in _started_loaders
        _started_loaders.add(base)
        if not base.num_workers:
            iterator = create()
            compat.wrap_fetcher(iterator, lambda fetcher: GuardedFetcher(fetcher, self.receive, first_pass=first_pass))
            return iterator
        if user_method(base, compat.CREATES_ITERATOR):
            return create()  # It may wrap the iterator that would have to unpack what the workers send.
        with Patcher() as patcher:
            compat.replace_worker_init(patcher, base, WorkerSetup(base.worker_init_fn, first_pass))
            iterator = create()
        compat.replace_next_from_workers(iterator, _WorkerReceiver(iterator, self))
        return iterator


def _fingerprint(batch: Batch) -> torch.Tensor:
    """The batch's ids, or a sample of its largest column, as images and audio are too large to keep."""
    if (values := batch.values.get("input_ids")) is None:
        values = max(batch.values.values(), key=torch.numel).detach().flatten()
        values = values[:: len(values) // _SAMPLED_ELEMENTS + 1 | 1].nan_to_num()
    return values.cpu()


class _WorkerReceiver:
    """Unpacks what workers send, for as long as they live. It must not keep the iterator, and so the workers, alive."""

    def __init__(self, iterator: Any, tap: LoaderTap) -> None:
        self._next, self.tap = weakref.WeakMethod(getattr(iterator, compat.NEXT_FROM_WORKERS)), tap

    def __call__(self) -> Any:
        sent = self._next()()  # type: ignore[misc]
        return self.tap.receive(sent.unpack()) if type(sent) is FromWorker else sent
