"""Notes the folders into which a hand-written loop saves its model, as it has no `output_dir`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakMethod, ref

from torch import nn

from trainguard.compat import models
from trainguard.compat.loop_saving import Kind, OnSave, watch_saves
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.tensors import is_plain, version
from trainguard.engine.report_files import ReportFiles
from trainguard.runtime.guard import Guard


class LoopSaves:
    """Only on the rank that has the run's folder. Its patches are global, so they do not keep it alive."""

    def __init__(self, guard: Guard, files: ReportFiles, is_in_the_loop: Callable[[], bool]) -> None:
        self._guard, self._files, self._process = guard, files, os.getpid()
        self._is_in_the_loop = WeakMethod(is_in_the_loop)
        self._latest: dict[Kind, list[Path]] = {"model": [], "pickle": [], "state": []}
        self._patcher = Patcher()
        self._versions = 0, 0
        """The number of updates at the end of the latest training pass, and the writes to the weights until then."""
        self._saved_at: int | None = None
        """The update whose weights the latest save holds, if that is known."""
        watch_saves(self._patcher, _while_alive(ref(self)))

    def close(self) -> None:
        self._patcher.undo()

    def note_pause(self) -> None:
        if self._versions[0] != (updates := self._guard.run.updates):
            self._versions = updates, self._writes()

    def has_only_the_last_weights(self) -> bool:
        """Whether the loop has saved its model in one place, with the weights of its last update."""
        places = self._latest["model"] + self._latest["pickle"]
        return len(places) == 1 and self._saved_at == self._guard.run.updates

    def to_verify(self) -> tuple[Path, bool] | None:
        """The latest saved folder that still exists, and whether its weights are pickled. A checkpoint comes last."""
        for kind, paths in self._latest.items():
            for path in filter(os.path.exists, reversed(paths)):
                return (path.parent, True) if kind == "pickle" else (path, not any(path.glob("*.safetensors")))
        return None

    def note(self, kind: Kind, saved: Any, place: Any, state: Any) -> None:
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
            # While another thread saves, the loop goes on, so its model must be neither read nor run.
            if (is_in_the_loop := self._is_in_the_loop()) is None or not is_in_the_loop():
                self._saved_at = None
                return
            if kind != "state":
                self._saved_at = guard.run.updates if self._are_latest_weights(state) else None
            with guard.reporter.at(self._guard.run.updates, None):
                guard.monitors.send_rare("loop_saved")

    def _writes(self) -> int:
        return sum(map(version, self._guard.run.model.parameters()))

    def _are_latest_weights(self, state: Any) -> bool:
        """False if the loop has loaded other weights since, or saves a copy, which may be of its best epoch."""
        run = self._guard.run
        if self._versions[0] == run.updates and self._versions[1] != self._writes():
            return False
        if state is None:
            return True
        own = {each.data_ptr() for each in run.model.parameters() if type(each) is nn.Parameter}
        return isinstance(state, dict) and any(is_plain(each) and each.data_ptr() in own for each in state.values())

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


def _while_alive(saves: ref[LoopSaves]) -> OnSave:
    def on_save(kind: Kind, saved: Any, place: Any, state: Any) -> None:
        if (alive := saves()) is not None:
            alive.note(kind, saved, place, state)

    return on_save
