"""Keeps `report.json` up to date during a run, and writes `report.html` at its end."""

import os
from pathlib import Path

from trainguard.engine.errors import InternalError, internal_error
from trainguard.engine.log import logger
from trainguard.findings import Report
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.render.text import describe


class ReportFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, self._page = folder, folder / "report.html"
        self._page_failed = False

    def save(self, report: Report, *, page: bool) -> InternalError | None:
        try:
            _write_atomically(self._folder / "report.json", report_json(report))
            self._page.unlink(missing_ok=True)  # If this run is killed, an earlier page must not pass for its own.
        except OSError as error:
            return InternalError("report", f"{self._folder} cannot be written: {error.strerror or error}")
        except Exception as error:
            return internal_error("report", error)
        try:
            if page and not self._page_failed:
                _write_atomically(self._page, report_html(report))
        except Exception as error:
            logger.warning("trainguard could not write %s: %s", self._page, describe(error))
            self._page_failed = True
        return None


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
