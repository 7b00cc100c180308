"""Which weights came from a checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loading:
    """The weight matrices of a model that `from_pretrained` built."""

    source: str
    loaded_elements: int
    fresh: tuple[str, ...]
    """The matrices that were newly initialised."""
    fresh_elements: int


@dataclass(frozen=True)
class NeverLoaded:
    """A model has the config of a checkpoint, but still has its initial weights."""

    source: str
    frozen: bool


@dataclass(frozen=True)
class FrozenRandom:
    """The weight matrices that the loss depends on, and that are neither loaded nor trained."""

    names: tuple[str, ...]
    unsaved: bool
    """Whether only an adapter will be saved."""


@dataclass(frozen=True)
class InitialAdapter:
    """An adapter was read from disk, and `zero` of its `lora_B` matrices are still zero."""

    name: str
    zero: int
    matrices: int


@dataclass(frozen=True)
class NestedAdapters:
    depth: int
    """How many times the model is wrapped in a `PeftModel`."""
