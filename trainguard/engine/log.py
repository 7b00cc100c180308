"""The `trainguard` logger. It prints by itself, around progress bars, until the program configures logging.

A framework may configure it to show other libraries' warnings only, as Axolotl does. The rest is then still printed.
"""

import logging
import sys

from tqdm.auto import tqdm

from trainguard.core.findings import Finding
from trainguard.core.masking import masked
from trainguard.render.text import finding_text

_is_new = "trainguard" not in logging.root.manager.loggerDict
logger = logging.getLogger("trainguard")
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "note": logging.INFO}


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and _root_takes(record)):
            try:
                tqdm.write(self.format(record), file=sys.stderr)
            except Exception:
                self.handleError(record)


def _root_takes(record: logging.LogRecord) -> bool:
    """False if the root logger has no handler, or if all that it has for the terminal would drop the record."""
    if terminals := [handler for handler in logging.root.handlers if _is_for_terminal(handler)]:
        return any(record.levelno >= handler.level and handler.filter(record) for handler in terminals)
    return bool(logging.root.handlers)


def _is_for_terminal(handler: logging.Handler) -> bool:
    try:
        return handler.stream in (sys.stdout, sys.stderr) or handler.stream.fileno() in (1, 2)  # type: ignore[attr-defined]
    except Exception:  # Any object may serve as a stream.
        return False


def _mask(record: logging.LogRecord) -> bool:
    record.msg, record.args = masked(record.getMessage()), None
    return True


if _is_new:
    logger.filters.clear()  # The framework's logger class has added them, and not the user.
logger.addHandler(_Console())
logger.addFilter(_mask)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log_finding(finding: Finding) -> None:
    logger.log(_LEVELS[finding.severity], "trainguard %s", finding_text(finding))
