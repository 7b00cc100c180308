"""The `trainguard` logger. It prints by itself, around progress bars, until the program configures logging."""

import logging
import sys

from tqdm.auto import tqdm

from trainguard.findings import Finding
from trainguard.masking import masked
from trainguard.render.text import finding_text

logger = logging.getLogger("trainguard")
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "note": logging.INFO}


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            try:
                tqdm.write(self.format(record), file=sys.stderr)
            except Exception:
                self.handleError(record)


def _mask(record: logging.LogRecord) -> bool:
    record.msg, record.args = masked(record.getMessage()), None
    return True


logger.addHandler(_Console())
logger.addFilter(_mask)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log_finding(finding: Finding) -> None:
    logger.log(_LEVELS[finding.severity], "trainguard %s", finding_text(finding))
