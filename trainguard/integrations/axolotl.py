"""The plugin for Axolotl."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from trainguard.runtime.callback import attach_if_unguarded

__all__ = ["TrainGuardPlugin"]


class TrainGuardPlugin(BasePlugin):
    """Guards the trainer that Axolotl builds. Its settings come from `[tool.trainguard]` in pyproject.toml.

    plugins:
      - trainguard.integrations.axolotl.TrainGuardPlugin
    """

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        attach_if_unguarded(trainer)
