"""Facts about a saved folder, once it has been loaded again."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Names = tuple[str, ...]
Kind = Literal["model", "adapter", "weights"]
"""`weights` means that the model class cannot be built from the folder, so only the files are read."""


class Change(NamedTuple):
    name: str
    before: Any
    now: Any


@dataclass
class Comparison:
    """How the reloaded model compares with the run's record."""

    tensors: int = 0
    """How many were compared, and `trained` how many of those the run trained."""
    trained: int = 0
    frozen: int = 0
    recognised: int = 0
    """How many trained tensors have the recorded values. Constant tensors do not count."""
    gap: float = 0.0
    """The summed difference of the trained values that no cast explains."""
    by_shape: int = 0
    """Trained tensors that are quantised, or that another rank held, so that only their shape was compared."""
    uncompared: Names = ()
    """Trained or merged tensors that may be there, and whose values could not be compared."""
    unread: Names = ()
    """Files of the folder that may hold them."""
    renamed: Names = ()
    """Trained tensors that were found by their values, under other names."""
    other_names: bool = False
    """The files have tensors of the shapes of the absent ones, but with different names and values."""
    absent: Names = ()
    changed: Names = ()
    """Both are trained tensors."""
    left_in_file: Names = ()
    """Trained and stored, but not used by the loaded model and without effect on its outputs."""
    changed_frozen: Names = ()
    changed_buffers: Names = ()
    altered: Names = ()
    """Tensors that a full model's files lack, and frozen ones that were loaded with different values."""
    second_adapter: bool = False
    """Loading has applied an adapter from the model's folder, which the run did not apply to these weights."""
    other_base: bool = False
    """Most of the frozen tensors differ."""
    trained_base: str | None = None
    """The base model of the run, unless the folder's adapter already names it."""
    outside_adapter: Names = ()
    """Those of the changed tensors that an adapter's file does not hold."""
    reshaped: tuple[Change, ...] = ()
    merged: bool = False
    not_merged_into: Names = ()
    """The layers that had an adapter, if they all still hold the base's values."""
    looks_unmerged: bool = False
    """All of their sampled values are the base's, though some kinds of adapter leave those unchanged."""
    merged_layers: int = 0
    """How many were compared with the base plus the adapter, and `mismerged` those that differ from that."""
    mismerged: Names = ()
    tied: tuple[str, str] | None = None
    """A head and an embedding that were separate in the run, and are now tied."""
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
    """The adapter has a different scaling factor than in the run."""
    own_code: str | None = None

    @property
    def outputs_differ(self) -> bool:
        return self.failure is not None or (self.distance is not None and self.distance > self.tolerance)

    @property
    def differs(self) -> bool:
        """If the outputs match, a difference in an untrained tensor, such as an unused pooler, does not count."""
        untrained = self.other_base or (self.distance is None and (self.changed_frozen or self.changed_buffers))
        weights = self.absent or self.changed or self.reshaped or self.not_merged_into or untrained
        files = self.altered or self.mismerged or self.second_adapter
        return bool(weights or files or self.rescaled or self.outputs_differ)

    @property
    def outputs_are_conclusive(self) -> bool:
        """Whether matching outputs make up for uncompared tensors. A lost adapter could hide in a coarse tolerance."""
        is_fine = self.precision == "float32" or (self.precision == "16-bit" and not self.looks_unmerged)
        return self.distance is not None and is_fine


Place = Literal["output folder", "checkpoint", "inside", "elsewhere"]
"""Where a folder is, relative to a run's output folder."""


@dataclass(frozen=True)
class OtherStep:
    """The folder has the weights of a recorded step other than the run's final one."""

    step: int | None
    final: int | None
    is_expected: bool
    """False if the user named the run's output folder, and so expects the final model."""


@dataclass(frozen=True)
class Stale:
    """The weights were saved before the last run with the same output folder began."""

    origin: str | None
    """Which run and step they are from, if known."""
    written: str
    began: str
    has_ended: bool
    place: Place
    saved_nearby: bool
    """Other weights have been saved next to them since that run began."""


@dataclass
class Reloaded:
    folder: str
    kind: Kind
    base: str | None = None
    failure: str | None = None
    prefix: str | None = None
    """The prefix that a wrapper, such as DDP, has added to the stored names."""
    unloaded: Names = ()
    """Tensors of the model that no file holds, and `unused` those of the files that the model does not take."""
    unused: Names = ()
    unloaded_adapter: Names = ()
    misshapen: Names = ()
    """Stored tensors whose shape does not match the config."""
    nonfinite: Names = ()
    unsaved_rows: Change | None = None
    """An embedding that the adapter does not hold: the base's rows, and those that are needed."""
    saved_rows: Change | None = None
    """An embedding that the adapter holds: the base's rows after loading, and the stored rows."""
    initial_adapter: bool = False
    beside_adapter: bool = False
    """The folder contains both a full model and an adapter."""
    beyond_embedding: Change | None = None
    """The embedding's rows, and the tokenizer's size."""
    lacks_config: str | None = None
    """The run's class, if `from_pretrained` cannot build it from the folder."""
    shadowed: tuple[str, str] | None = None
    """The file that loading reads, and a newer one that it ignores."""
    comparison: Comparison | None = None
    other_step: OtherStep | None = None
    holds_step: int | None = None
    """Set if a checkpoint has the weights of a different step than its name says."""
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
    """What the run had, but was not saved with a full model."""
    processor: tuple[Change, ...] = ()
    """Settings for images, audio or video."""
    broken_template: str | None = None
    vocabulary: Change | None = None
    """A changed size, or the changed id of an added token."""
    special: tuple[Change, ...] = ()
    ids: Change | None = None
    """A text, and its ids from the first difference on."""
    template: Change | None = None
    """The renderings of one conversation."""
    ends: tuple[tuple[int, str], ...] = ()
    """Tokens that end an answer, but at which generation does not stop."""
    ends_trained: bool = False
    """Whether that is known from the training rows, rather than from the chat template."""
    stops: tuple[int, ...] = ()
    stops_from: str = ""
