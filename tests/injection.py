"""Finds the functions of trainguard that a job calls, and makes any one of them raise, in forked children too."""

import dis
import inspect
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import trainguard
from trainguard.isolation import confinement

PACKAGE = f"{Path(trainguard.__file__).parent}{os.sep}"


def name_of(code):
    return f"{code.co_filename.removeprefix(PACKAGE)}:{code.co_qualname}"


def is_start(frame):
    """A generator is also called each time it resumes, and to be closed."""
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] == bytes([dis.opmap["RESUME"], 0])


@contextmanager
def traced(on_call):
    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)
        sys.settrace(before)


def functions_called(job, folders, notes):
    """By name. A comprehension or a lambda is a part of the function around it."""
    seen, tops = set(), tuple(PACKAGE + folder for folder in folders)

    def note(frame, event, arg):
        if (code := frame.f_code) not in seen and code.co_filename.startswith(tops) and is_start(frame):
            seen.add(code)
            if (
                not code.co_name.startswith("<") and code.co_flags & inspect.CO_OPTIMIZED
            ):  # No module's or class's body.
                with notes.open("a") as file:
                    print(name_of(code), file=file)

    notes.write_text("")
    # Neither a confined child nor one in a private view could write the notes.
    really_written = mock.patch("trainguard.sandbox.caches.find", return_value=(str(notes.parent),))
    with mock.patch.object(confinement, "confine"), really_written, traced(note):
        job()
    return sorted(set(notes.read_text().split()))


def failing(name):
    """Each call of the function raises."""

    def resume(frame, event, arg):
        """Python drops a trace function that has raised."""
        sys.settrace(fail)
        sys.setprofile(None)

    def fail(frame, event, arg):
        code = frame.f_code
        if code.co_qualname == function and name_of(code) == name and is_start(frame):
            sys.setprofile(resume)
            raise ZeroDivisionError("injected")

    function = name.partition(":")[2]
    return traced(fail)
