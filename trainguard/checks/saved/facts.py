"""Facts about a saved folder, once it has been loaded again."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Names = tuple[str, ...]
Kind = Literal["model", "adapter", "weights"]
"""`weights` are those of a class that cannot be built from the folder."""


class Change(NamedTuple):
    name: str
    before: Any
    now: Any


@dataclass
class Comparison:
    """The reloaded model against the run's record."""

    tensors: int = 0
    """How many were compared, and `trained` how many of those the run trained."""
    trained: int = 0
    frozen: int = 0
    recognised: int = 0
    """The trained tensors that have the recorded values, without those whose values are all alike."""
    gap: float = 0.0
    """The summed difference of the trained values that no cast explains."""
    by_shape: int = 0
    """Trained tensors that are quantised, or that another rank held."""
    uncompared: Names = ()
    """Trained or merged tensors that may be there, and whose values could not be compared."""
    unread: Names = ()
    """Files of the folder that may hold them."""
    renamed: Names = ()
    """Trained tensors that were found by their values, under other names."""
    other_names: bool = False
    """The files have tensors of the shapes of the absent ones, with other names and other values."""
    absent: Names = ()
    changed: Names = ()
    """Both are trained tensors."""
    left_in_file: Names = ()
    """Trained and stored, and no part of the loaded model or of its outputs."""
    changed_frozen: Names = ()
    changed_buffers: Names = ()
    altered: Names = ()
    """Tensors that a whole model's files lack, and frozen ones that were loaded with other values."""
    second_adapter: bool = False
    """Loading has applied an adapter that lies beside the model, and that the run did not have on these weights."""
    other_base: bool = False
    """Most of the frozen tensors differ."""
    outside_adapter: Names = ()
    """Those of the changed tensors that an adapter's file does not hold."""
    reshaped: tuple[Change, ...] = ()
    merged: bool = False
    not_merged_into: Names = ()
    """The layers that had an adapter, if they all still hold the base's values."""
    looks_unmerged: bool = False
    """All of their sampled values are the base's, which some kinds of adapter leave so."""
    merged_layers: int = 0
    """How many were compared with the base plus the adapter, and `mismerged` those that differ from that."""
    mismerged: Names = ()
    tied: tuple[str, str] | None = None
    """A head and an embedding that were apart in the run, and are one now."""
    part: str = ""
    """The module of the run's model that the folder holds, if it is not all of it."""
    distance: float | None = None
    tolerance: float = 0.0
    precision: str = ""
    no_outputs: str = ""
    failure: str | None = None
    """What the reloaded model raised for the recorded rows."""
    settings: tuple[Change, ...] = ()
    rescaled: bool = False
    """The adapter is multiplied by another factor than in the run."""
    own_code: str | None = None

    @property
    def outputs_differ(self) -> bool:
        return self.failure is not None or (self.distance is not None and self.distance > self.tolerance)

    @property
    def differs(self) -> bool:
        """Equal outputs clear a tensor that was not trained, such as a pooler that nothing reads."""
        untrained = self.other_base or (self.distance is None and (self.changed_frozen or self.changed_buffers))
        weights = self.absent or self.changed or self.reshaped or self.not_merged_into or untrained
        files = self.altered or self.mismerged or self.second_adapter
        return bool(weights or files or self.rescaled or self.outputs_differ)

    @property
    def outputs_vouch(self) -> bool:
        """Whether equal outputs stand in for tensors that were not compared. A lost adapter must not fit in them."""
        is_fine = self.precision == "float32" or (self.precision == "16-bit" and not self.looks_unmerged)
        return self.distance is not None and is_fine


Place = Literal["output folder", "checkpoint", "inside", "elsewhere"]
"""Where a folder is, seen from a run's output folder."""


@dataclass(frozen=True)
class OtherStep:
    """The folder holds the weights of a recorded step, and the run ended with others."""

    step: int | None
    final: int | None
    is_expected: bool
    """False if the user asked for what the run left in its output folder."""


@dataclass(frozen=True)
class Stale:
    """The weights were there before the last run into the same output folder began, and are not that run's."""

    origin: str | None
    """Whose they are, if that is known."""
    written: str
    began: str
    has_ended: bool
    place: Place
    saved_nearby: bool
    """Weights have been saved beside them since that run began."""


@dataclass
class Reloaded:
    folder: str
    kind: Kind
    base: str | None = None
    failure: str | None = None
    prefix: str | None = None
    """What a wrapper has put into the stored names."""
    unloaded: Names = ()
    """Tensors of the model that no file holds, and `unused` those of the files that the model does not take."""
    unused: Names = ()
    unloaded_adapter: Names = ()
    misshapen: Names = ()
    """Stored tensors of another shape than the config gives."""
    nonfinite: Names = ()
    unsaved_rows: Change | None = None
    """An embedding that the adapter does not hold: the base's rows, and those that are needed."""
    saved_rows: Change | None = None
    """One that it holds: the rows that loading makes room for, and the stored ones."""
    initial_adapter: bool = False
    beside_adapter: bool = False
    """The folder holds a whole model and an adapter too."""
    beyond_embedding: Change | None = None
    """The embedding's rows, and the tokenizer's size."""
    lacks_config: str | None = None
    """The run's class, if `from_pretrained` cannot build it from the folder."""
    shadowed: tuple[str, str] | None = None
    """The file that loading reads, and a newer one that it passes over."""
    comparison: Comparison | None = None
    other_step: OtherStep | None = None
    holds_step: int | None = None
    """For a checkpoint that has the weights of another."""
    stale: Stale | None = None


@dataclass
class Inference:
    folder: str
    failure: str | None = None
    """Why the folder's tokenizer does not load."""
    stand_in: str | None = None
    """Where the tokenizer is from, if the folder has none."""
    lost: Names = ()
    """What the Trainer saved with the model, and the folder no longer has."""
    unsaved: Names = ()
    """What the run had, and a whole model was saved without."""
    processor: tuple[Change, ...] = ()
    """Settings for images, sound or video."""
    broken_template: str | None = None
    vocabulary: Change | None = None
    """The size, or the id of an added token."""
    special: tuple[Change, ...] = ()
    ids: Change | None = None
    """A text, and its ids from the first that differs."""
    template: Change | None = None
    """The renderings of one conversation."""
    ends: tuple[tuple[int, str], ...] = ()
    """Tokens that end an answer, and at which generation does not stop."""
    ends_trained: bool = False
    """Whether that is known from the run's rows, and not from the template."""
    stops: tuple[int, ...] = ()
    stops_from: str = ""
