"""What all processes of one check know about their view, and how any of them ends the check."""

import json
import os
import signal
import sys
import sysconfig
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import get_native_id
from traceback import walk_stack, walk_tb
from typing import NamedTuple

from trainguard.inspection.installed import INSTALLED, innermost
from trainguard.sandbox import raw
from trainguard.sandbox.caches import Caches
from trainguard.sandbox.effects import Effect

STARTED_AT = "TRAINGUARD_STARTED_AT"
"""In a program's environment: the line of the script that has started it."""
POLL_SECONDS, GRACE_SECONDS = 0.02, 2.0
"""After a refusal in another process, the worker has `GRACE_SECONDS` to write its findings."""
_OWN = (str(Path(__file__).parents[1]) + os.sep, "<")


class Refusal(NamedTuple):
    action: str
    """Completes "the script was stopped, as it"."""
    where: str | None


@dataclass(frozen=True)
class Session:
    scratch: str
    caches: Caches
    has_link_tree: bool
    has_copy_tree: bool = False
    confines_programs: bool = False
    """The kernel keeps programs other than Python from writing outside the view."""
    worker: int = 0
    """The process that runs the check."""

    @property
    def shared(self) -> str:
        """A folder that is the same inside the view and outside."""
        return os.path.join(self.scratch, "shared")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Session":
        values = json.loads(text)
        caches = values.pop("caches")
        return cls(**values, caches=Caches(tuple(caches["folders"]), caches["started"]))

    def allows(self, path: str, effect: Effect) -> bool:
        """Whether a real file may be written. The path has no symlinks."""
        if raw.is_within(path, self.scratch) or path.startswith(("/proc/", "/memfd:", "/dev/fd/")):
            return True
        is_opened = effect in (Effect.WRITE, Effect.OVERWRITE, Effect.MODIFY)
        return self.caches.allow(path, effect) or (is_opened and raw.is_special(path))

    def refuse(self, refusal: Refusal) -> None:
        """Tells the worker to end the check. Of several refusals, the first is kept."""
        draft = f"{self.shared}/refusal-{get_native_id()}"
        with suppress(OSError):  # The check may be over.
            if self.refusal() is None:
                with raw.open_file(draft, "w") as file:
                    json.dump(refusal, file)
                raw.rename(draft, f"{self.shared}/refusal")
                # Only once: native code that repeats an interrupted call would be refused and interrupted again.
                if os.getpid() != self.worker and not self.has_copy_tree:
                    os.kill(self.worker, signal.SIGURG)

    def refusal(self) -> Refusal | None:
        # Windows keeps a file closed to others while it renames it.
        with suppress(FileNotFoundError, PermissionError), raw.open_file(f"{self.shared}/refusal") as file:
            return Refusal(*json.load(file))
        return None


def calling_line(error: BaseException | None = None) -> str | None:
    """The innermost line of the user's code, or else of a library: on the stack, or where `error` was raised."""
    stack = [*reversed(list(walk_stack(sys._getframe()))), *walk_tb(None if error is None else error.__traceback__)]
    found = innermost(stack, _OWN, prefer_user_code=True)
    return found and "{}:{}".format(*found)


def is_called_by_a_library() -> bool:
    """Whether the nearest caller outside the standard library and trainguard is an installed package."""
    packages = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
    for frame, _ in walk_stack(sys._getframe()):
        name = frame.f_code.co_filename
        if not name.startswith(_OWN) and (name.startswith(packages) or not name.startswith(INSTALLED)):
            return name.startswith(packages)
    return False
