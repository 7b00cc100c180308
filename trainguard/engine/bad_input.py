"""Why a config could not become a Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_CAUSE_CHARS = 400


class BadInput(Exception):
    """The config, model, data or collator (the `subject`) cannot be loaded or parsed."""

    def __init__(self, subject: str, message: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.subject = subject
        self.message = message
        self.where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return BaseException.__new__, (type(self), *self.args), vars(self)


class EmptySplit(BadInput):
    """The data was read, and there is nothing in it to train on."""

    def __init__(self, reason: str, split: str, where: str, fix: str = "Use a dataset that has rows with text") -> None:
        super().__init__("data", f"the dataset is empty: {reason}", where)
        self.split = split
        self.fix = fix


class Reported(BadInput):
    """The job cannot go on, and a finding already says why."""


@contextmanager
def as_bad_input(subject: str, message: str, where: str | None = None) -> Iterator[None]:
    """Turn whatever a library or the user's code raises into `BadInput`."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(subject, f"{message}: {cause(error)}", where) from error


def cause(error: BaseException) -> str:
    """One short line. A wrapper that only says that something failed is followed by what it wraps."""
    text = " ".join(str(error).split())
    if error.__cause__ is not None and len(text) < MAX_CAUSE_CHARS // 4:
        text = f"{text}: {' '.join(str(error.__cause__).split())}"
    return shortened(f"{type(error).__name__}: {text}", MAX_CAUSE_CHARS)


def shortened(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[:limit] + "..."
