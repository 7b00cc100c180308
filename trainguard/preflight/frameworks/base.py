"""What `check` and `run` need to know of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from trainguard.checks.config.readers.read import Config
from trainguard.compat.patcher import Patcher

Values = dict[str, Any]


class Framework(ABC):
    name: ClassVar[str]
    """The name of its dialect, which is also its import name."""
    title: ClassVar[str]
    distribution: ClassVar[str]
    needs_machine: ClassVar[tuple[str, ...]]
    """Patterns of the keys that a check leaves out and lists, as they need a GPU or a cluster."""
    needs_service: ClassVar[tuple[str, ...]]
    """Patterns of the keys that a check leaves out, as they would contact an online service."""
    validators: ClassVar[tuple[str, ...]]
    """The modules in which it validates a config."""
    refuses_unknown_keys: ClassVar[bool] = True
    prepared_key: ClassVar[str | None] = None
    """The key that names its cache folder for tokenized rows."""

    def require_installed(self, config: Config) -> None:
        if find_spec(self.name) is None:
            raise config.error(
                f"this is a config for {self.title}, which is not installed here. Install trainguard in the "
                f"environment that trains it, or: pip install {self.distribution} "
                "(or pass --dialect, if this guess is wrong)"
            )

    @abstractmethod
    def recognises(self, config: Config) -> bool: ...

    @abstractmethod
    def command(self, path: str, values: Values) -> list[str]:
        """The module behind its usual command, and the arguments that train the config."""

    @abstractmethod
    def one_process(self, path: str, values: Values) -> list[str]:
        """The module and the arguments that each process of that command runs."""

    @abstractmethod
    def known_keys(self, values: Values) -> Collection[str]:
        """This imports the framework."""

    @abstractmethod
    def asks_for_attention_kernel(self, values: Values) -> bool: ...

    @abstractmethod
    def for_checking(self, values: Values, scratch: Path) -> Values:
        """What to set so that it runs on a CPU, with prepared data in `scratch`. The keys above are left out."""

    def environment(self, values: Values) -> Mapping[str, str]:
        return {}

    def skip_weight_downloads(self, patcher: Patcher) -> None:  # noqa: B027
        """For a framework that downloads a model's files ahead of `from_pretrained`."""
