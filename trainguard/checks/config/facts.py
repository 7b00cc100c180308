"""What is read from a training config, and from the launch and DeepSpeed configs that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EXCLUSIVE = (("fp16", "bf16"), ("fp16_full_eval", "bf16_full_eval"), ("fsdp", "deepspeed"))


@dataclass(frozen=True)
class KeyProblem:
    """A key that is unread, repeated or deprecated."""

    key: str
    where: str
    kind: Literal["renamed", "misspelt", "removed", "unknown", "own", "refused", "repeated", "deprecated"]
    reader: str
    """The program whose keys it was compared with."""
    other: str = ""
    """The key that is meant or nearest. For a repeated key, the place of the one that wins."""
    advice: str = ""


@dataclass(frozen=True)
class WrongValue:
    key: str
    where: str
    problem: str
    fix: str


@dataclass(frozen=True)
class Conflict:
    """A setting that the program refuses, given the other settings, the model or the data."""

    key: str
    where: str
    problem: str
    fix: str
    severity: Literal["error", "warning", "note"] = "error"
    """A warning where it depends on the launch. A note where only the unchanged example script refuses it."""


@dataclass(frozen=True)
class ConfigValues:
    """One file's settings. Nested keys are dotted."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """Defaults included."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Only of the keys that are given."""

    def __getitem__(self, key: str) -> Any:
        return self.values.get(key)

    def where(self, *keys: str) -> str | None:
        return next((self.places[key] for key in keys if key in self.places), None)


@dataclass(frozen=True)
class Sharding:
    """DeepSpeed or FSDP as the recipe and its launch set it up."""

    kind: Literal["DeepSpeed", "FSDP"] | None = None
    zero_stage: int | None = None
    checkpoints_activations: bool = False
    """The recipe's own `fsdp_config` asks for it."""
    saves_shards: bool = False
    wrapped_classes: tuple[str, ...] = ()
    refusals: tuple[Conflict, ...] = ()
    """What the libraries' own validation refuses."""


@dataclass(frozen=True)
class Recipe:
    training: ConfigValues
    launch: ConfigValues = field(default_factory=ConfigValues)
    deepspeed: ConfigValues = field(default_factory=ConfigValues)
    processes: int | None = None
    """None where no launch settings say."""
    sharding: Sharding = Sharding()
