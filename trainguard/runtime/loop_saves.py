"""Notes the folders into which a hand-written loop saves its model, as it has no `output_dir`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import ref

from torch import nn

from trainguard.compat import models
from trainguard.compat.loop_saving import Kind, watch_saves
from trainguard.compat.patcher import Patcher
from trainguard.engine.report_files import ReportFiles
from trainguard.runtime.guard import Guard


class LoopSaves:
    """Only on the rank that has the run's folder. Its patches are global, so they do not keep it alive."""

    def __init__(self, guard: Guard, files: ReportFiles) -> None:
        self._guard, self._files, self._process = guard, files, os.getpid()
        self._latest: dict[Kind, list[Path]] = {"model": [], "pickle": [], "state": []}
        self._patcher = Patcher()
        watch_saves(self._patcher, _while_alive(ref(self)))

    def close(self) -> None:
        self._patcher.undo()

    def to_verify(self) -> tuple[Path, bool] | None:
        """The latest saved folder that still exists, and whether its weights are pickled. A checkpoint comes last."""
        for kind, paths in self._latest.items():
            for path in filter(os.path.exists, reversed(paths)):
                return (path.parent, True) if kind == "pickle" else (path, False)
        return None

    def note(self, kind: Kind, saved: Any, place: Any) -> None:
        guard = self._guard
        if os.getpid() != self._process or not self._guard.run.updates or not isinstance(place, str | os.PathLike):
            return
        with guard.reporter.catch_internal("record"):
            if not self._is_of_the_run(kind, saved):
                return
            with suppress(OSError):
                path = Path(place).resolve()
                # An upload saves into a temporary folder, so the one before it is kept too.
                self._latest[kind] = [*(each for each in self._latest[kind][-3:] if each != path), path]
                if kind != "pickle":  # Its folder may hold the files of many runs.
                    self._files.add_saved(path)
            with guard.reporter.at(self._guard.run.updates, None):
                guard.monitors.send_rare("loop_saved", kind == "state")

    def _is_of_the_run(self, kind: Kind, saved: Any) -> bool:
        """A part of the model, a copy or a teacher does not count."""
        run = self._guard.run
        if kind == "state":
            return saved is run.accelerator
        model = models.unwrapped(run.model)
        if kind == "model":
            return isinstance(saved, nn.Module) and models.unwrapped(saved) in (model, models.without_adapters(model))
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        return isinstance(saved, dict) and bool(trained) and all(name in saved for name in trained)


def _while_alive(saves: ref[LoopSaves]) -> Callable[[Kind, Any, Any], None]:
    def on_save(kind: Kind, saved: Any, place: Any) -> None:
        if (alive := saves()) is not None:
            alive.note(kind, saved, place)

    return on_save
