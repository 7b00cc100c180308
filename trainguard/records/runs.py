"""Finds the guarded runs that a saved folder may come from, and which of them its location points to."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainguard.checks.saved.facts import Place
from trainguard.compat.transformers_.checkpoint_files import step_of
from trainguard.compat.transformers_.saved_arguments import saved_output_dir
from trainguard.engine import run_folder
from trainguard.engine.bad_input import BadInput
from trainguard.engine.report_files import stopping_error
from trainguard.records import record as records
from trainguard.records.record import FINAL, FOLDER, Record

MAX_RECENT = 8
"""How many of the newest runs have their records read to order them."""
_MAX_REPORT_BYTES = 64 << 20
_LAST_BEGAN = attrgetter("last_began")


@dataclass(eq=False)
class RecordedRun:
    folder: Path
    output: Path | None
    began: float
    saved: tuple[Path, ...] = ()
    """The folders into which a hand-written loop has saved."""

    def has_place(self, folder: Path, place: Place) -> bool:
        return folder == self.output or (place == "output folder" and folder in self.saved)

    def wrote(self, path: Path) -> bool:
        """Whether the path is in a folder into which the run has saved."""
        return any(path.resolve().is_relative_to(each) for each in (self.output, *self.saved) if each)

    def read(self) -> list[tuple[Path, Record]]:
        """The final record, and then the others from the newest. A running job may delete one at any moment."""
        found = []
        for path in self.folder.glob("record-*.safetensors"):
            with suppress(records.Unreadable):
                found.append((path, records.read(path, examples=False)))
        return sorted(found, key=lambda pair: (pair[0].name != FINAL, -pair[1].time))

    @cached_property
    def records(self) -> dict[Path, Record]:
        return dict(self.read())

    @property
    def final(self) -> Record | None:
        return self.records.get(self.folder / FINAL)

    @cached_property
    def report(self) -> dict[str, Any]:
        """Its `report.json`. Empty if that cannot be read."""
        with suppress(OSError, ValueError, RecursionError):
            if (path := self.folder / "report.json").is_file() and path.stat().st_size <= _MAX_REPORT_BYTES:
                return document if isinstance(document := json.loads(path.read_bytes()), dict) else {}
        return {}

    @property
    def findings(self) -> set[str]:
        """Its warnings and errors, such as `warning[loss-spike]`."""
        findings = listed if isinstance(listed := self.report.get("findings"), list) else []
        loud = (each for each in findings if isinstance(each, dict) and each.get("severity") in ("warning", "error"))
        return {f"{each['severity']}[{str(each.get('rule'))[:100]}]" for each in loud}

    @cached_property
    def stop(self) -> str:
        """Such as `was stopped by error[nonfinite-update] at step 3`. Empty if no error has stopped the run."""
        if (error := stopping_error(self.folder)) is None:
            return ""
        return f"was stopped by error[{error.rule}]" + (f" at step {error.step}" if error.step else "")

    @property
    def why_no_record(self) -> str:
        """It follows the run's name."""
        if self.stop:
            return f"{self.stop}, before a record was written; fix that error and train again"
        return "has no record: it has not reached its first checkpoint or its end, or the `saved` rules were turned off"

    @property
    def last_began(self) -> float:
        """A resumed run has begun more than once."""
        return max([self.began, *(record.began or 0.0 for record in self.records.values())])


@dataclass
class Candidates:
    tied: list[RecordedRun]
    """The runs that the user named, or whose output folder contains the folder. The latest comes first."""
    others: list[RecordedRun]
    place: Place


def checkpoint_of(path: Path) -> Path | None:
    """The folder itself or, for a named adapter, its parent."""
    return next((each for each in (path, path.parent) if step_of(each) is not None), None)


def find_runs(path: Path, asked: Path, named: Path | None, report_dir: Path | None) -> Candidates:
    """`asked` is the folder that the user gave, and `path` the one in it that has the weights. Both are resolved."""
    places = list(_places(path, asked))
    if named is not None:
        tied = recorded_runs(named, "--run")
        fitting: list[Place] = [place for folder, place in places if any(run.has_place(folder, place) for run in tied)]
        return Candidates(latest_first(tied), [], fitting[0] if fitting else "elsewhere")
    homes = [folder / FOLDER for folder, _ in places] + sorted(path.parent.glob(f"*/{FOLDER}"))
    homes += [report_dir.resolve()] if report_dir else []
    found = [RecordedRun(run.place, run.output, run.began, run.saved) for run in run_folder.runs(path)]
    found += [run for home in dict.fromkeys(homes) for run in runs_in(home)]
    for folder, place in places:
        if tied := [run for run in found if run.has_place(folder, place)]:
            return Candidates(latest_first(tied), [run for run in found if not run.has_place(folder, place)], place)
    return Candidates([], found, "elsewhere")


def _places(path: Path, asked: Path) -> Iterator[tuple[Path, Place]]:
    """The folders that may be the run's output folder, from the most likely."""
    yield from ((folder, "output folder") for folder in (path, asked))
    if checkpoint := checkpoint_of(path):
        yield checkpoint.parent, "checkpoint"
    yield path.parent, "inside"
    if output := saved_output_dir(path):
        # A relative output_dir is relative to an unknown working directory.
        for start in (*path.parents, Path.cwd()):
            with suppress(OSError, ValueError, RuntimeError):
                yield (start / output).resolve(), "elsewhere"


def named_runs(given: Path) -> list[RecordedRun]:
    """An output folder may be gone, and a run's folder may have been copied from another machine."""
    folder = given.resolve()
    found = runs_in(folder)
    if not found:
        found += [RecordedRun(run.place, run.output, run.began, run.saved) for run in run_folder.runs_of(folder)]
        found += runs_in(folder / FOLDER)
    return found


def recorded_runs(given: Path, option: str) -> list[RecordedRun]:
    """Like `named_runs`. Raises `BadInput` if none has a record."""
    found = named_runs(given)
    if not any(any(run.folder.glob("record-*.safetensors")) for run in found):
        message = (
            f"no record found; {option} takes the output folder of a guarded run, or a run's folder in .trainguard/"
        )
        raise BadInput("record", f"the run {latest_first(found)[0].why_no_record}" if found else message, str(given))
    return found


def runs_in(folder: Path) -> list[RecordedRun]:
    """The run of a `report_dir` and the earlier ones in it, or that of a `_trainguard/` of trainguard 0.1.0."""
    found: list[RecordedRun] = []
    with suppress(OSError):
        for each in (folder, *filter(Path.is_dir, sorted(folder.iterdir()))):
            if each != folder and not found:
                break
            run, files = run_folder.read(each), list(each.glob("record-*.safetensors"))
            # A `_trainguard/` moves with its output folder.
            output = folder.parent if folder.name == FOLDER else run.output if run else None
            if run is not None:
                found.append(RecordedRun(each, output, run.began, run.saved))
            elif files:
                times = [record.time for _, record in RecordedRun(each, None, 0.0).read()]
                found.append(RecordedRun(each, output, min(times, default=0.0)))
    return found


def latest_first(runs: list[RecordedRun], began: Callable[[RecordedRun], float] = _LAST_BEGAN) -> list[RecordedRun]:
    """A resumed run is as new as its last start, which only its records tell. Those of old runs are not read."""
    by_start = sorted(runs, key=lambda run: -run.began)
    by_writing = sorted(runs, key=_last_written, reverse=True)
    newest = dict.fromkeys([*by_start[:MAX_RECENT], *by_writing[:MAX_RECENT]])
    ordered = sorted(newest, key=began, reverse=True) if len(newest) > 1 else newest
    return [*ordered, *(run for run in by_start if run not in newest)]


def _last_written(run: RecordedRun) -> float:
    with suppress(OSError):
        return run.folder.stat().st_mtime
    return 0.0
