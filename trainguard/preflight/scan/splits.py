"""Goes through a job's splits, and compares those that are held out with the training data."""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from trainguard.checks.batch.facts import EmptyData
from trainguard.checks.data.facts import Overlap
from trainguard.checks.labels.monitors.samples import length_limit
from trainguard.compat.datasets_ import is_arrow
from trainguard.compat.ownership import user_method
from trainguard.core.findings import summarise
from trainguard.isolation.dry_run import Unavailable
from trainguard.preflight.scan.duplicates import report_duplicates
from trainguard.preflight.scan.overlap import find_overlap
from trainguard.preflight.scan.prompts import PromptReader
from trainguard.preflight.scan.reader import Arguments, SplitReader, read_failure
from trainguard.runtime.guard import Guard

_EMPTYING = ("answers-truncated", "chat-role-unknown")
"""An error of these rules explains why the trainer has dropped every row."""


class Split(NamedTuple):
    name: str
    dataset: Any
    get_loader: Callable[[], Any]
    arguments: Arguments | None = None


WorstBatches = dict[str, Callable[[int], Any]]
"""For each split, a function from a batch size to the batch that needs the most memory."""


def scan(trainer: Any, guard: Guard, max_rows: int | None) -> WorstBatches:
    return scan_splits(_splits(trainer), guard, max_rows, length_limit(trainer.args))


def scan_splits(splits: Iterable[Split], guard: Guard, max_rows: int | None, limit: int | None = None) -> WorstBatches:
    """The training split comes first. `limit` is the length at which its rows were cut."""
    reporter, train, worst = guard.reporter, None, WorstBatches()
    for split, dataset, get_loader, arguments in splits:
        reporter.split = split
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            errors = (each for each in reporter.report.findings if each.severity == "error")
            cause = next((each.rule for each in errors if each.split == split and each.rule in _EMPTYING), None)
            if cause is None:
                reporter.emit(EmptyData())
            elif split == "train":
                reason = f"no batch was built, as the trainer dropped every training row; fix {cause} first"
                reporter.report._accounts.no_input = reason
            continue
        try:
            loader = get_loader()
        except Exception as error:
            reporter.emit(read_failure(error))
            continue
        with reporter.catch_internal("batch"):
            if reporter.setup.generates:
                summarise(reporter.report, split, (prompts := PromptReader(guard, dataset)).read(max_rows))
                if split == "train" and (longest := prompts.worst()):
                    worst[split] = longest
            else:
                reader = SplitReader(guard, loader, arguments)
                summarise(reporter.report, split, reader.read(max_rows, limit))
                dataset = dataset if reader.dataset is None else reader.dataset
                if reader.worst:
                    worst[split] = reader.worst.of
        if "seq_lengths" not in (dataset.column_names if is_arrow(dataset) else ()):  # Packed rows hide theirs.
            report_duplicates(reporter, split, dataset, max_rows)
        if split == "train":
            train = dataset
        elif train is not None and reporter.wants(Overlap):
            with reporter.catch_internal(Overlap):
                _compare(guard, train, dataset, max_rows)
    reporter.split = None
    return worst


def _splits(trainer: Any) -> Iterator[Split]:
    if trainer.train_dataset is not None or user_method(trainer, "get_train_dataloader"):
        yield Split("train", trainer.train_dataset, trainer.get_train_dataloader)
    if isinstance(trainer.eval_dataset, dict):
        for name, dataset in trainer.eval_dataset.items():
            yield Split(f"eval_{name}", dataset, partial(trainer.get_eval_dataloader, name))
    elif trainer.eval_dataset is not None:
        yield Split("eval", trainer.eval_dataset, trainer.get_eval_dataloader)


def _compare(guard: Guard, train: Any, held_out: Any, max_rows: int | None) -> None:
    try:
        guard.reporter.emit(find_overlap(train, held_out, max_rows))
    except Unavailable as reason:
        guard.reporter.skip(str(reason), Overlap)
