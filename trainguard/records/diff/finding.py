"""Finds the record that a path stands for, or those of the last two runs."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainguard.compat.transformers_.checkpoint_files import checkpoints_in, step_of
from trainguard.core.settings import REPORT_DIR
from trainguard.core.wording import short_path
from trainguard.engine import run_folder
from trainguard.engine.bad_input import BadInput
from trainguard.records import record as records
from trainguard.records.diff.saved_values import SavedValues
from trainguard.records.record import FINAL, FOLDER, Record, name_for
from trainguard.records.runs import RecordedRun, checkpoint_of, find_runs, latest_first, named_runs, runs_in

_RECORDS = "record-*.safetensors"
_GIVE = "give the output folder or a checkpoint of a guarded run, or a run's folder in .trainguard/"


@dataclass
class Located:
    run: RecordedRun
    path: Path
    record: Record


def two_runs(a: Path | None, b: Path | None) -> tuple[Located, Located, list[str]]:
    """Also returns what the user should know about the choice. Raises `BadInput`."""
    if a is None and b is None:
        return _last_two(_nearby_runs(), "here")
    if a is None or b is None:
        raise BadInput("usage", "give two runs, or none to compare the last two")
    one, other = _locate(a), _locate(b)
    if one.path.resolve() != other.path.resolve():
        return one, other, []
    if (
        a.resolve() == b.resolve()
        and one.run.has_place(a.resolve(), "output folder")
        and len(runs := named_runs(a)) > 1
    ):
        with suppress(BadInput):
            return _last_two(runs, f"of {a}")
    return one, other, ["A and B are the same run"]


def _locate(given: Path) -> Located:
    """An output folder stands for its last run. A folder that was moved or saved elsewhere is known by its weights."""
    path = given.resolve()
    if path.is_file() and path.match(_RECORDS):
        run = next(iter(runs_in(path.parent)), RecordedRun(path.parent, None, 0.0))
        return _read(run, path)
    if own := [run for run in runs_in(path) if run.folder == path]:
        return _last_record(own[0])
    if named := latest_first(named_runs(given), _last_began):
        # A loop may have saved here before its last epoch.
        located = _by_weights(SavedValues(path), named[:1], []) if path != named[0].output else None
        last = _last_record(named[0])
        return located or last
    if not path.exists():
        raise BadInput("run", f"no such folder, and no guarded run had it as its output folder; {_GIVE}", str(given))
    found, saved = find_runs(path, path, None, _report_dir()), SavedValues(path)
    step = step_of(checkpoint) if (checkpoint := checkpoint_of(path)) else None
    # An output folder that was renamed may hold only checkpoints.
    last_checkpoint = None if saved else next(iter(checkpoints_in(path)), None)
    saved = SavedValues(last_checkpoint) if last_checkpoint else saved
    expected = [run.folder / (FINAL if step is None else name_for(step)) for run in found.tied]
    is_here = found.place in ("checkpoint", "inside") and bool(found.tied)
    # It is read first, as a damaged record must not be passed over for an earlier run's.
    by_place = _read(found.tied[0], expected[0]) if is_here and expected[0].exists() else None
    if located := _by_weights(saved, [*found.tied, *found.others], expected):
        return _last_record(located.run) if last_checkpoint else located
    if by_place and (step is not None or saved):
        return by_place
    lack = "no guarded run has trained the weights in it" if saved else "it belongs to no guarded run"
    raise BadInput("run", f"{lack}; {_GIVE}", str(given))


def _by_weights(saved: SavedValues, runs: list[RecordedRun], expected: list[Path]) -> Located | None:
    best, nearest = None, float("inf")
    for run in runs if saved else ():
        for path, record in sorted(run.read(), key=lambda pair: pair[0] not in expected):
            if (gap := saved.gap(record)) is not None and gap < nearest:
                best, nearest = Located(run, path, record), gap
                if not gap:
                    return best
    return best


def _nearby_runs() -> list[RecordedRun]:
    """The state folder holds the runs of all projects, so those of this one come first."""
    here, state = Path.cwd(), run_folder.state_folder()
    found = [RecordedRun(run.place, run.output, run.began, run.saved) for run in run_folder.runs()]
    homes = [here / FOLDER, *sorted(here.glob(f"*/{FOLDER}")), *filter(None, [_report_dir()])]
    found += [run for home in homes for run in runs_in(home.resolve())]
    found = list({run.folder: run for run in found}.values())
    own = [run for run in found if run.folder.parent != state or (run.output and run.output.is_relative_to(here))]
    return own or found


def _last_two(runs: list[RecordedRun], where: str) -> tuple[Located, Located, list[str]]:
    trained, passed_over = [], []
    for run in latest_first(runs, _last_began):
        located = _last_record(run) if any(run.folder.glob(_RECORDS)) else None
        if located is not None and _has_trained(located.record):
            trained.append(located)
        else:
            why = "has not made a training step" if located else run.why_no_record
            passed_over.append(f"{short_path(run.folder)} {why}")
        if len(trained) == 2:
            break
    if len(trained) < 2:
        count = "only one guarded training run" if trained else "no guarded training run"
        advice = f". The run {passed_over[0]}" if passed_over else "; to compare two runs, give their output folders"
        raise BadInput("run", f"{count} with a record was found {where}{advice}")
    return trained[1], trained[0], [f"left out: {each}" for each in passed_over[:3]]


def _has_trained(record: Record) -> bool:
    """The weights of a loop that loads its best epoch at the end belong to no step."""
    return bool(record.weights_step or (record.step is None and record.updates is None))


def _last_began(run: RecordedRun) -> float:
    with suppress(BadInput):
        return max(run.began, _last_record(run).record.began or 0.0)
    return run.began


def _last_record(run: RecordedRun) -> Located:
    """The final one or, of a run that is unfinished, that of the highest step."""
    paths = sorted(run.folder.glob(_RECORDS), key=lambda path: (path.name == FINAL, _step_in(path)))
    if not paths:
        raise BadInput("record", f"the run {run.why_no_record}", short_path(run.folder))
    return _read(run, paths[-1])


def _step_in(path: Path) -> int:
    number = path.stem.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def _read(run: RecordedRun, path: Path) -> Located:
    try:
        return Located(run, path, records.read(path, examples=False))
    except records.Unreadable as error:
        raise BadInput("record", str(error), str(path)) from None


def _report_dir() -> Path | None:
    return Path(given) if (given := os.environ.get(REPORT_DIR)) else None
