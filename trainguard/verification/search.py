"""Finds the record that belongs to a folder: by the folder's location and by its weights.

If several records fit, the closest is used. A folder's location is itself, its parent, or the `output_dir` in its
`training_args.bin`.

An earlier run's weights are an error in the output folder, and in a subfolder unless the last run saved beside it.
Elsewhere they are a warning if the last run ended without saving a model, and otherwise a note. In a `checkpoint-N`
they are a warning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from trainguard.checks.saved.facts import Comparison, OtherStep, Stale
from trainguard.compat.transformers_.checkpoint_files import is_checkpoint, step_of
from trainguard.compat.weight_files import holds_weights
from trainguard.engine.bad_input import BadInput
from trainguard.records import record as records
from trainguard.records.model import state_digest
from trainguard.records.record import FINAL, Record, name_for
from trainguard.records.runs import RecordedRun, checkpoint_of, find_runs
from trainguard.records.sections import ModelInfo
from trainguard.verification.comparison import compare
from trainguard.verification.folder import Folder
from trainguard.verification.saved_model import SavedModel

MAX_OUTPUT_COMPARISONS = 8
"""How many runs are compared by their outputs, which takes a forward pass for each."""
CLOSER_RATIO = 0.5
"""A record replaces a likelier one only if its difference is less than this share of that one's."""


@dataclass
class Found:
    run: RecordedRun
    path: Path
    record: Record
    comparison: Comparison
    is_source: bool = False
    """The weights or the outputs show that the folder was saved from the recorded model."""

    @property
    def model(self) -> ModelInfo:
        return _model_of(self.record)


@dataclass
class Choice:
    found: Found | None = None
    why_none: str = (
        "none was found; if this model was trained with trainguard, pass that run's output folder with --run"
    )
    is_undecided: bool = False
    """There is no record, though the folder belongs to a run or may do so."""
    other_step: OtherStep | None = None
    holds_step: int | None = None
    stale: Stale | None = None


def when(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


class Search:
    def __init__(self, folder: Folder, asked: Path, named: Path | None, report_dir: Path | None) -> None:
        self._folder, self._path = folder, folder.path.resolve()
        self._checkpoint = checkpoint_of(self._path)
        self._runs = find_runs(self._path, asked.resolve(), named, report_dir)
        self._why_none = ""
        self._resembled: str | None = None
        self.expected = self._expected()
        """The record that the folder should match, going by its location."""

    def choose(self, saved: SavedModel) -> Choice:
        source = self._source(saved)
        if source is not None and not self._is_wrong_checkpoint(source):
            source.comparison = compare(saved, source.model)
            stale = self._stale(source)
            return Choice(source, stale=stale, other_step=None if stale else self._other_step(source))
        if self.expected is not None:
            expected = Found(*self.expected, compare(saved, _model_of(self.expected[2])))
            if source is not None:
                return Choice(expected, holds_step=source.record.weights_step)
            return self._by_place(expected)
        why = self._why_none or self._resembled
        return Choice(why_none=why, is_undecided=True) if why else Choice()

    def _expected(self) -> tuple[RecordedRun, Path, Record] | None:
        if not self._runs.tied:
            return None
        last, step = self._runs.tied[0], step_of(self._checkpoint) if self._checkpoint else None
        what = "its end" if step is None else f"step {step}"
        lack = f"{last.stop} and has no record" if last.stop else "has no record"
        self._why_none = f"the run {last.folder} {lack} of {what}, and no other record has these weights"
        for run in self._runs.tied if self._checkpoint else [last]:
            if not (path := run.folder / (FINAL if step is None else name_for(step))).exists():
                continue
            try:
                record = records.read(path, examples=False)
            except records.Unreadable as error:
                raise BadInput("record", str(error), str(path)) from None
            if self._checkpoint and record.state and state_digest(self._checkpoint) not in (None, record.state):
                self._why_none = f"{path} belongs to a checkpoint of another run"
            elif record.model is None:
                self._why_none = f"{path} does not describe a model"
            elif self._is_other_adapter(record.model):
                self._why_none = f"{path} belongs to the adapter {record.model.adapters[0]!r}"
            else:
                return run, path, record
        return None

    def _is_other_adapter(self, record: ModelInfo) -> bool:
        """PEFT saves each adapter but "default" into a folder of its name."""
        name = self._path.name if self._path.name in record.adapters + record.idle_adapters else "default"
        return self._folder.is_adapter and name in record.idle_adapters

    def _candidates(self) -> Iterator[tuple[RecordedRun, Path, Record]]:
        """The most likely record comes first."""
        if self.expected is not None:
            yield self.expected
        for run in self._runs.tied:
            yield from ((run, path, record) for path, record in run.records.items())
        for run in self._runs.others:
            yield from ((run, path, record) for path, record in run.read())

    def _source(self, saved: SavedModel) -> Found | None:
        """The record of the model from which the folder was saved."""
        best, undecided = None, []
        for run, path, record in self._candidates():
            if record.model is None or self._is_other_adapter(record.model):
                continue
            found = Found(run, path, record, weights := compare(saved, record.model, outputs=False), is_source=True)
            # A folder that predates a run, such as its base, is not from it. But copies and clocks can change times.
            is_possible = run in self._runs.tied or self._folder.written >= run.began
            if _has_weights(weights, saved) and (is_possible or not (weights.gap or weights.differs)):
                if best is None or _mean_gap(weights) < CLOSER_RATIO * _mean_gap(best.comparison):
                    best = found
                if not weights.gap:
                    break
            elif is_possible:
                if not (weights.trained or weights.differs) and weights.frozen:
                    undecided.append(found)
                self._resembled = self._resembled or _resemblance(found)
        return best or self._by_outputs(saved, undecided)

    def _by_outputs(self, saved: SavedModel, undecided: list[Found]) -> Found | None:
        """Frozen weights prove nothing, as all runs on one base share them."""
        best, nearest = None, float("inf")
        runs = list(dict.fromkeys(found.run for found in undecided))[:MAX_OUTPUT_COMPARISONS]
        for found in undecided:
            if found.run in runs:
                compared = compare(saved, found.model)
                if (
                    compared.outputs_are_conclusive
                    and not compared.differs
                    and (compared.distance or 0.0) < CLOSER_RATIO * nearest
                ):
                    best, nearest = found, compared.distance or 0.0
        return best

    def _is_wrong_checkpoint(self, source: Found) -> bool:
        """Its trainer_state.json is that of the expected record, but its weights are from another step."""
        if self._checkpoint is None or self.expected is None or state_digest(self._checkpoint) is None:
            return False
        return source.path != self.expected[1] and source.run is self.expected[0]

    def _by_place(self, expected: Found) -> Choice:
        """No record has the folder's weights."""
        record, compared, written = expected.record, expected.comparison, self._folder.written
        if self._checkpoint or not compared.differs:
            return Choice(expected)
        if self._runs.place == "output folder" and record.began is not None and written < record.began:
            return Choice(expected, stale=self._stale_fact(None, expected.run))
        if self._runs.place == "inside" and "config" in self._folder.settings and not compared.tensors:
            return Choice(why_none=f"{expected.path} belongs to another model", is_undecided=True)
        if written < record.time:
            why = f"the weights were saved before the run's end, at a step of which {expected.run.folder} has no record"
            return Choice(why_none=why, is_undecided=True)
        return Choice(expected)

    def _stale(self, source: Found) -> Stale | None:
        output = source.run.output
        runs = self._runs.tied or [run for run in self._runs.others if output is not None and run.output == output]
        last, step = max(runs, key=lambda run: run.last_began, default=source.run), source.record.weights_step
        at_step = "" if step is None else f"step {step:,} of "
        if source.run is not last and source.run.last_began < last.last_began:
            return self._stale_fact(f"{at_step}an earlier run ({source.run.folder})", last)
        is_final_save = self._runs.place == "output folder" and self._checkpoint is None
        was_resumed = source.run is last and (source.record.began or last.last_began) < last.last_began
        if is_final_save and was_resumed and self._folder.written < last.last_began and source.path.name != FINAL:
            return self._stale_fact(f"{at_step}the run before it was resumed", last)
        return None

    def _stale_fact(self, origin: str | None, last: RecordedRun) -> Stale:
        nearby = [*self._path.parent.glob("*/*"), *(last.output.glob("*") if last.output else ())]
        saved = [file for file in nearby if holds_weights(file) and step_of(file.parent) is None and file.is_file()]
        is_saved = any(file.stat().st_mtime >= last.last_began for file in saved if file.parent != self._path)
        times = when(self._folder.written), when(last.last_began)
        return Stale(origin, *times, last.final is not None, self._runs.place, is_saved)

    def _other_step(self, source: Found) -> OtherStep | None:
        final, step = source.run.final, source.record.weights_step
        is_whole_run = self._runs.place == "output folder" and self._checkpoint is not None
        if final is None or final.weights_step in (None, step):
            return None
        if (self._checkpoint or is_checkpoint(self._path)) and not is_whole_run:
            return None
        return OtherStep(step, final.weights_step, is_expected=not is_whole_run)


def _model_of(record: Record) -> ModelInfo:
    """A record without this section is never a candidate."""
    assert record.model is not None
    return record.model


def _has_weights(compared: Comparison, saved: SavedModel) -> bool:
    """Whatever else is wrong with the folder, the trained values that it holds are the record's."""
    if compared.recognised:
        return saved.loaded.drawn.issuperset(compared.changed)
    return bool(compared.merged_layers) and not (compared.mismerged or compared.not_merged_into or compared.changed)


def _mean_gap(compared: Comparison) -> float:
    return compared.gap / compared.trained


def _resemblance(found: Found) -> str | None:
    """Why the folder may be a faulty copy of this run's model."""
    compared, option = found.comparison, f"if it was made from that run, compare it with --run {found.run.folder}"
    if compared.merged and compared.frozen and not (compared.changed_frozen or compared.reshaped):
        state = "without its adapter" if compared.not_merged_into else "but its adapter was not recognized in it"
        return f"the folder has the base model of a guarded run, {state}; {option}"
    if 2 * compared.recognised > compared.trained:
        return f"{compared.recognised:,} of {compared.trained:,} trained tensors are those of a guarded run; {option}"
    return None
