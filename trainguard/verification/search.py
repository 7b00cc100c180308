"""Finds the record that belongs to a folder."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainguard.compat.transformers_.resuming import saved_output_dir
from trainguard.engine import run_folder
from trainguard.facts.saved import Comparison
from trainguard.preflight.errors import BadInput
from trainguard.records import record as records
from trainguard.records.model import state_digest
from trainguard.records.record import FINAL, FOLDER, OF_CHECKPOINTS, Record, name_for
from trainguard.verification.folder import Folder, step_of

MOST_PASSES = 8
"""So many records are tried by their outputs, which takes a pass through the model for each."""
_ELSEWHERE = "if a guarded run made this folder, name it with --run OUTPUT_DIR"


@dataclass
class Found:
    path: Path
    record: Record
    comparison: Comparison


class Search:
    def __init__(self, folder: Folder, run: Path | None) -> None:
        self._folder, self._path, self._is_named = folder, folder.path.resolve(), run is not None
        self._checkpoint = next((p for p in (self._path, self._path.parent) if step_of(p) is not None), None)
        self._home = next((home for home in self._homes(run) if any(home.glob("record-*.safetensors"))), None)
        if run is not None and self._home is None:
            raise BadInput("record", "it has no record; only a guarded run keeps one", str(run))
        self.why_none = f"none was found; {_ELSEWHERE}"
        self.expected = self._expected()
        """The one that the folder should match, by its place."""

    def choose(self, compare: Callable[..., Comparison]) -> Found | None:
        """Any other than the expected one must prove itself by the weights."""
        expected = Found(*self.expected, compare(self.expected[1])) if self.expected else None
        if expected and (self._checkpoint or _matches(expected.comparison)):
            return expected
        if (other := self._matching(compare)) or expected is None:
            return other
        is_inside = not self._is_named and self._home not in _homes_of(self._path)
        if is_inside and "config" in self._folder.settings and not expected.comparison.tensors:
            self.why_none = f"none applies: {expected.path} is of another model"
        elif expected.comparison.differs and self._folder.written < expected.record.time:
            self.why_none = (
                f"none applies: the weights were saved before the run's end, and differ from {expected.path}"
            )
        else:
            return expected
        return None

    def _matching(self, compare: Callable[..., Comparison]) -> Found | None:
        undecided = []
        for path in self._others():
            with suppress(records.Unreadable):
                if not self._is_other_adapter(record := records.read(path)):
                    weights = compare(record, outputs=False)
                    if weights.trained and _matches(weights):
                        return Found(path, record, compare(record))
                    if not weights.trained and not weights.differs:
                        undecided.append((path, record))
        tried = [Found(path, record, compare(record)) for path, record in undecided[:MOST_PASSES]]
        fitting = [found for found in tried if _matches(found.comparison)]
        return min(fitting, key=lambda found: found.comparison.distance or 0.0, default=None)

    def _homes(self, run: Path | None) -> Iterator[Path]:
        if run is not None:
            yield from (run, *_homes_of(run))
            return
        yield from _homes_of(self._path if self._checkpoint is None else self._checkpoint.parent)
        if output_dir := saved_output_dir(self._path):
            # A relative one is from a working directory that is not known.
            for start in (*self._path.parents, Path.cwd()):
                yield from _homes_of(start / output_dir)
        yield from _homes_of(self._path.parent)

    def _expected(self) -> tuple[Path, Record] | None:
        if self._home is None:
            return None
        step = step_of(self._checkpoint) if self._checkpoint else None
        path = self._home / (FINAL if step is None else name_for(step))
        if not path.exists():
            self.why_none = (
                f"none applies: {self._home} has none of {'the end of the run' if step is None else f'step {step}'}"
            )
            return None
        try:
            record = records.read(path)
        except records.Unreadable as error:
            raise BadInput("record", str(error), str(path)) from None
        if self._checkpoint and record.state and state_digest(self._checkpoint) not in (None, record.state):
            self.why_none = f"none applies: {path} is of another run's checkpoint"
        elif self._is_other_adapter(record):
            self.why_none = f"none applies: {path} is of the adapter {record.adapters[0]!r}"
        else:
            return path, record
        return None

    def _is_other_adapter(self, record: Record) -> bool:
        """PEFT saves each adapter but "default" into a folder of its name."""
        name = self._path.name if self._path.name in record.adapters + record.idle_adapters else "default"
        return self._folder.is_adapter and name in record.idle_adapters

    def _others(self) -> Iterator[Path]:
        if self._checkpoint:
            return
        if self._home is not None:
            yield from _newest_first(self._home.glob(OF_CHECKPOINTS))
        if not self._is_named:
            homes = [
                run.path for run in run_folder.runs(self._path) if run.output and run.output.parent == self._path.parent
            ]
            homes += self._path.parent.glob(f"*/{FOLDER}")
            beside = (path for home in homes for path in home.glob("record-*.safetensors"))
            yield from (path for path in _newest_first(beside) if path.parent != self._home)


def _homes_of(output: Path) -> list[Path]:
    return [*(run.path for run in run_folder.runs_of(output)), output / FOLDER]


def _newest_first(paths: Iterator[Path]) -> list[Path]:
    try:
        return sorted(paths, key=lambda path: -path.stat().st_mtime)
    except OSError:  # Another user's folder, or a run that is rotating its checkpoints.
        return []


def _matches(comparison: Comparison) -> bool:
    """Frozen weights prove nothing, as all runs on one base share them. A merged adapter shows only in the outputs."""
    if comparison.trained:
        return not (comparison.changed or comparison.absent)
    return comparison.distance is not None and not comparison.differs
