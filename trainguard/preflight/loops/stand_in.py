"""A placeholder for the model's output. How the loop uses it shows whether it trains on the model's built-in loss."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any, NoReturn

import torch

from trainguard.compat.torch_ import graph

_SCALINGS = ("Mul", "Div", "Mean", "Sum", "ToCopy", "Clone", "View")


class StandInOutput:
    """It has a loss and nothing else. `on_other_use` ends the script."""

    def __init__(self, on_other_use: Callable[[], NoReturn]) -> None:
        self._on_other_use, self._loss = on_other_use, torch.ones((), requires_grad=True)
        self._read: Callable[[Any], Any] | None = None

    def __getattr__(self, name: str) -> torch.Tensor:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._give(attrgetter(name)) if name == "loss" else self._on_other_use()

    def __getitem__(self, key: Any) -> torch.Tensor:
        return (
            self._give(itemgetter(key)) if isinstance(key, str | int) and key in ("loss", 0) else self._on_other_use()
        )

    def _give(self, read: Callable[[Any], Any]) -> torch.Tensor:
        self._read = read
        return self._loss.clone()  # The loop may divide it in place.


def loss_reader(output: StandInOutput, trained: torch.Tensor) -> Callable[[Any], Any] | None:
    """The function that reads the loss from a real output, if `trained` is that loss, possibly scaled."""
    nodes = list(graph.nodes(trained))
    leaves = [node for node in nodes if getattr(node, "variable", None) is output._loss]
    is_scaled = all(node in leaves or graph.kind(node).startswith(_SCALINGS) for node in nodes)
    return output._read if leaves and is_scaled else None
