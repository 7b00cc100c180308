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
    kind: Literal["renamed", "misspelt", "removed", "unknown", "refused", "repeated", "deprecated"]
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
class Recipe:
    training: ConfigValues
    launch: ConfigValues = field(default_factory=ConfigValues)
    deepspeed: ConfigValues = field(default_factory=ConfigValues)
    processes: int | None = None
    """None where no launch settings say."""
