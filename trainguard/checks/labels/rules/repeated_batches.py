"""Every DataLoader worker yields the same rows of an `IterableDataset`.

Why: each worker gets a copy of the dataset. Unless `__iter__` shards it, each batch is trained on once per worker, and
a run of fixed length sees only a fraction of the data. The rule warns once two workers have yielded 8 different rows in
the same order at the start of an epoch.

Example:
    def __iter__(self):
        yield from self.rows   # with dataloader_num_workers=4

Fix:
    worker = torch.utils.data.get_worker_info()
    yield from islice(self.rows, worker.id, None, worker.num_workers) if worker else self.rows

Quiet for: repeats in later epochs; natural duplicates; tiny datasets; workers that each shuffle differently.

Reports: https://github.com/huggingface/datasets/issues/3423, https://github.com/vahidk/tfrecord/issues/78
"""

from dataclasses import dataclass, field

from trainguard.checks.labels.facts import WorkerBatch
from trainguard.core.rule import Findings, Rule, Setup

# Fewer different rows in the same order may be a tiny dataset that is cycled through.
MIN_REPEATED_ROWS = 8


@dataclass
class Epoch:
    key: int | None = None
    first: dict[tuple[int, tuple[int, ...]], int] = field(default_factory=dict)
    """By a batch's number and rows, the first worker that yielded it."""
    repeated: set[int] = field(default_factory=set)


RULE = Rule(
    __name__, __doc__, "warning", state=Epoch, otherwise="no IterableDataset is read by several DataLoader workers"
)


def judge(batch: WorkerBatch, setup: Setup, epoch: Epoch) -> Findings:
    if epoch.key != batch.epoch:
        epoch.key, epoch.first, epoch.repeated = batch.epoch, {}, set()
    first = epoch.first.setdefault((batch.number, batch.digests), batch.worker)
    if first == batch.worker:
        return
    epoch.repeated.update(batch.digests)
    if len(epoch.repeated) >= MIN_REPEATED_ROWS:
        yield RULE.warning(
            f"Each batch is repeated {batch.workers} times, because the IterableDataset is not sharded: DataLoader "
            f"workers {first} and {batch.worker} yield the same {len(epoch.repeated)} rows in the same order",
            fix="Shard the rows in __iter__ with torch.utils.data.get_worker_info(), or use a single DataLoader worker",
            evidence={"workers": batch.workers, "rows": len(epoch.repeated)},
        )
