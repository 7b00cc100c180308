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
    """Of its dialect, and of the package that it is imported as."""
    title: ClassVar[str]
    distribution: ClassVar[str]
    needs_machine: ClassVar[tuple[str, ...]]
    """Patterns of the keys that a check leaves out and lists, as they need a GPU or a cluster."""
    reaches_out: ClassVar[tuple[str, ...]]
    """Patterns of the keys that a check leaves out, as they would reach a service."""
    validators: ClassVar[tuple[str, ...]]
    """The modules in which it validates a config."""
    refuses_unknown_keys: ClassVar[bool] = True
    prepared_key: ClassVar[str | None] = None
    """It names a folder in which tokenized rows are kept."""

    def require_installed(self, config: Config) -> None:
        if find_spec(self.name) is None:
            raise config.error(
                f"this is a config for {self.title}, which is not installed here. Install trainguard in the "
                f"environment that trains it, or: pip install {self.distribution} "
                "(or, if that guess is wrong, name its dialect with --dialect)"
            )

    @abstractmethod
    def recognises(self, config: Config) -> bool: ...

    @abstractmethod
    def command(self, path: str, values: Values) -> list[str]:
        """The module behind its usual command, and the arguments that train the config."""

    @abstractmethod
    def one_process(self, path: str, values: Values) -> list[str]:
        """The same for what each of that command's processes runs."""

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

    def keep_weights_away(self, patcher: Patcher) -> None:  # noqa: B027
        """For a framework that downloads a model's files ahead of `from_pretrained`."""
