"""Finds the run that trained a model, by its weights and by the folders that it was loaded from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trainguard.checks.inference.facts import State
from trainguard.checks.inference.readers.weights import Match
from trainguard.checks.saved.facts import Place
from trainguard.core.wording import short_path, some
from trainguard.engine import run_folder
from trainguard.records import record as records
from trainguard.records.record import FINAL, STEP_RECORDS, Record
from trainguard.records.runs import RecordedRun, find_runs, latest_first, runs_in
from trainguard.records.sections import ModelInfo

MAX_RUNS, MAX_RECORDS = 24, 16
"""How many runs are compared, those of the model's folders first, and how many earlier records of them."""
NO_RUN = "no guarded run was found that trained it"


@dataclass
class Found:
    run: RecordedRun
    path: Path
    record: Record
    model: ModelInfo
    match: Match
    place: Place | None
    """How the model's folder relates to the run's output folder, if it does."""
    last: Record | None = None
    """The run's final record, if this is an earlier one."""
    is_superseded: bool = False
    """Whether a later run has ended in the folder that the model was loaded from."""

    @property
    def name(self) -> str:
        return name_of(self.run)


def name_of(run: RecordedRun) -> str:
    return short_path(run.output or (run.saved[-1] if run.saved else run.folder))


def candidates(folders: Sequence[Path], report_dir: Path | None) -> dict[Path, tuple[RecordedRun, Place | None]]:
    """By their folders. The runs that a model's folder points to come first, and then the newest."""
    tied: dict[Path, tuple[RecordedRun, Place | None]] = {}
    others = [RecordedRun(run.place, run.output, run.began, run.saved) for run in run_folder.runs()]
    others += runs_in(report_dir.resolve()) if report_dir else []
    for folder in folders:
        found = find_runs(folder, folder, None, report_dir)
        tied = {run.folder: (run, found.place) for run in found.tied} | tied
        others += found.others
    newest = sorted(others, key=lambda run: -run.began)
    return tied | {run.folder: (run, None) for run in newest if run.folder not in tied}


def last_record(run: RecordedRun) -> tuple[Path, Record, ModelInfo] | None:
    """That of the last checkpoint, if the run is still going or was killed."""
    return next(_records(run), None)


def search(
    compare: Callable[[ModelInfo], Match],
    is_base: Callable[[Found], bool],
    folders: Sequence[Path],
    tokenizer_folders: Sequence[Path],
    named: Sequence[RecordedRun],
    report_dir: Path | None,
) -> tuple[State, Found | None, str]:
    """The last item says why no run was chosen."""
    runs: list[tuple[RecordedRun, Place | None]] = [(run, "output folder") for run in latest_first(list(named))]
    seen: list[Found] = []
    left = iter(range(MAX_RECORDS))

    def records() -> Iterator[Found]:
        """The likeliest first. Each is compared only when it is asked for."""
        for run, place in runs or candidates(folders, report_dir).values():
            if len(seen) == MAX_RUNS or not (last := last_record(run)):
                continue
            seen.append(found := Found(run, *last, compare(last[2]), place))
            newer = (each for each in seen[:-1] if each.run.output == run.output and each.path.name == FINAL)
            found.is_superseded = place == "output folder" and not named and any(newer)
            yield found
            yield from _earlier(found, compare, left) if place else ()
        yield from (each for found in seen if not found.place for each in _earlier(found, compare, left))

    trained: list[Found] = []
    for each in (each for each in records() if each.match.is_trained):
        if not each.match.related:
            return "trained", each, ""
        trained.append(each)
    if trained:
        return "trained", min(trained, key=lambda each: len(each.match.related) / len(each.match.trained)), ""
    latest = list({each.name: each for each in reversed(seen)}.values())[::-1]
    if bases := [each for each in latest if is_base(each)]:
        # The tokenizer often comes from the run's folder, even where the model does not.
        hints = {key for key, (_, place) in candidates(tokenizer_folders, report_dir).items() if place and bases[1:]}
        bases = [each for each in bases if each.place] or [each for each in bases if each.run.folder in hints] or bases
        if not bases[1:]:
            return "base", bases[0], ""
        names = some([each.name for each in bases])
        return "unknown", None, f"it is the base model of several runs ({names}), without the weights that they trained"
    if latest and (tied := latest[0]).place and not tied.match.has_other_adapter:
        match = tied.match
        is_related = len(match.related) + len(match.unverified) > len(match.unrelated) and not match.has_other_base
        if is_related and (tied.place != "output folder" or not match.related or tied.path.name != FINAL):
            return "unrecorded", tied, ""
        if tied.place != "inside" and (match.related or match.unrelated or match.other_frozen):
            return "other", tied, ""
    return "unknown", None, "its weights are not those of the run that was named" if named else NO_RUN


def _earlier(last: Found, compare: Callable[[ModelInfo], Match], left: Iterator[int]) -> Iterator[Found]:
    """The run's other records, if the model may be one of them. A resumed run began with an earlier one's weights."""
    was_continued = last.match.start and any(last.run.folder.glob(STEP_RECORDS))
    if last.match.related or was_continued or (last.match.unrelated and last.place):
        for (path, record, model), _ in zip(_records(last.run, but=last.path), left, strict=False):
            yield replace(last, path=path, record=record, model=model, match=compare(model), last=last.record)


def _records(run: RecordedRun, but: Path | None = None) -> Iterator[tuple[Path, Record, ModelInfo]]:
    """The final record, and then the others from the newest. A running job may delete one at any moment."""
    paths: list[Path] = []
    with suppress(OSError):
        paths = sorted(run.folder.glob("record-*.safetensors"), key=lambda p: (p.name != FINAL, -p.stat().st_mtime))
    for path in (each for each in paths if each != but):
        with suppress(records.Unreadable):
            if (record := records.read(path, examples=False)).model is not None:
                yield path, record, record.model
