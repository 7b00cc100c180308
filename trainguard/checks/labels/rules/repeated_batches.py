"""Every loader worker serves the same rows of a stream.

Why: each worker gets its own copy of an `IterableDataset`. Unless `__iter__` takes its share, each batch is trained on
once for each worker, and a run of fixed length sees only a fraction of the data.

Example:
    def __iter__(self):
        yield from self.rows   # with dataloader_num_workers=4

Fix:
    worker = torch.utils.data.get_worker_info()
    yield from islice(self.rows, worker.id, None, worker.num_workers) if worker else self.rows

Quiet for: later epochs, natural duplicates, tiny data sets, and workers that each shuffle in their own way.

Reports: https://github.com/huggingface/datasets/issues/3423, https://github.com/vahidk/tfrecord/issues/78
"""

from dataclasses import dataclass, field

from trainguard.checks.labels.facts import WorkerBatch
from trainguard.core.rule import Findings, Rule, Setup

# Fewer different rows in the same order may be a tiny data set that is cycled through.
FEWEST_ROWS = 8


@dataclass
class Epoch:
    key: int | None = None
    first: dict[tuple[int, tuple[int, ...]], int] = field(default_factory=dict)
    """For the number and the rows of an opening batch, the first worker that served it."""
    repeated: set[int] = field(default_factory=set)


RULE = Rule(__name__, __doc__, "warning", state=Epoch)


def judge(batch: WorkerBatch, setup: Setup, epoch: Epoch) -> Findings:
    if epoch.key != batch.epoch:
        epoch.key, epoch.first, epoch.repeated = batch.epoch, {}, set()
    first = epoch.first.setdefault((batch.number, batch.digests), batch.worker)
    if first == batch.worker:
        return
    epoch.repeated.update(batch.digests)
    if len(epoch.repeated) >= FEWEST_ROWS:
        yield RULE.warning(
            f"loader workers {first} and {batch.worker} serve the same {len(epoch.repeated)} rows in the same order: "
            f"each of the {batch.workers} workers reads its own copy of the stream",
            fix="in __iter__, take every n-th row by torch.utils.data.get_worker_info(), or use one worker",
            evidence={"workers": batch.workers, "rows": len(epoch.repeated)},
        )
