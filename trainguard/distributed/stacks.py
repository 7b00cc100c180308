"""Where another thread of this process is."""

from types import FrameType

from trainguard.inspection.source import _INSTALLED, _PLUMBING, place

SHOWN_FRAMES = 12


def own_line(frames: list[FrameType]) -> str | None:
    """The innermost line of the user's code, or failing that outside torch."""
    outside = [frame for frame in frames if not frame.f_code.co_filename.startswith(_PLUMBING)]
    own = [frame for frame in outside if not frame.f_code.co_filename.startswith(_INSTALLED)]
    return next(map(_line, own or outside), None)


def stack_lines(frames: list[FrameType]) -> list[str]:
    """The innermost calls, innermost last, without the guard's own wrappers."""
    shown = [frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("trainguard.")]
    return [f"{_line(frame)} in {frame.f_code.co_name}" for frame in reversed(shown[:SHOWN_FRAMES])]


def _line(frame: FrameType) -> str:
    return place(frame.f_code.co_filename, frame.f_lineno)
