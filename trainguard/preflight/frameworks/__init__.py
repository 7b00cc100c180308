"""The frameworks whose configs are checked by running their code. Importing this package imports none of them."""

from trainguard.preflight.frameworks.axolotl import Axolotl
from trainguard.preflight.frameworks.base import Framework
from trainguard.preflight.frameworks.llamafactory import LlamaFactory
from trainguard.preflight.frameworks.swift import Swift

FRAMEWORKS: dict[str, Framework] = {each.name: each for each in (Axolotl(), Swift(), LlamaFactory())}
_LAUNCHED = {("llamafactory.cli", "train"): "llamafactory.launcher", ("axolotl.cli.main", "train"): "axolotl.cli.train"}


def past_the_launcher(module: str, arguments: list[str]) -> tuple[str, list[str]]:
    """The module that a framework's command would launch in other processes. A check runs it directly."""
    launched = _LAUNCHED.get((module, next(iter(arguments), "")))
    return (launched, arguments[1:]) if launched else (module, arguments)
