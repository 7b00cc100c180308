"""The frameworks whose configs are checked by running their own code. Importing this package imports none of them."""

from trainguard.preflight.frameworks.axolotl import Axolotl
from trainguard.preflight.frameworks.base import Framework
from trainguard.preflight.frameworks.llamafactory import LlamaFactory
from trainguard.preflight.frameworks.swift import Swift

FRAMEWORKS: dict[str, Framework] = {each.name: each for each in (Axolotl(), Swift(), LlamaFactory())}
