"""Keeps `report.json` and `report.html` true while a run lasts, so that a killed run needs no signal handler."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from trainguard.core.findings import Finding, Report
from trainguard.engine import run_folder
from trainguard.engine.atomic_file import write_atomically
from trainguard.engine.errors import InternalError, internal_error
from trainguard.engine.log import logger
from trainguard.engine.parts import Kind, Part, joined, parse_part, part_json
from trainguard.engine.run_folder import RunFolder
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.render.text import describe

JSON, PAGE, PARTS = "report.json", "report.html", "parts"


class ReportFiles:
    """The files of one guard, through all its loops. Only rank 0 has them, so a job has one folder."""

    def __init__(self, output: Path | None, report_dir: Path | None) -> None:
        self.output, self._report_dir = output, report_dir
        self._run: RunFolder | None = None
        self._part: Part | None = None
        self._has_joined = self._page_failed = False
        self._failure: InternalError | None = None
        self._process = os.getpid()
        self.whole = Report()
        """The report as it was last saved, with the run's other parts."""

    @property
    def folder(self) -> Path | None:
        """None if no folder could be made."""
        return None if self._run is None else self._run.path

    def begin(self, kind: Kind, *, stops_on_error: bool, resumed_at: int = 0, checkpoint: Path | None = None) -> None:
        """A loop begins. Only the first loop and the first training decide which run this is."""
        if self._part is not None and (kind == "evaluation" or self._part.kind == "training"):
            return
        try:
            if self._has_joined:  # That evaluation was the start of this training, and not the end of an earlier one.
                self._leave()
            if self._run is None:
                self._choose(continues=kind == "evaluation" or resumed_at > 0, checkpoint=checkpoint)
        except OSError as error:
            self._failure = _unwritable(self._report_dir or "the run's folder", error)
        name = self._part.name if self._part else f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{os.getpid()}"
        self._part = Part(name, kind, Report(), resumed_at, stops_on_error)

    def add_saved(self, folder: Path) -> None:
        """A hand-written loop has saved into this folder, by which the run can then be found. Raises `OSError`."""
        if self._run is not None:
            self._run = run_folder.with_saved(self._run, folder)

    def save(self, report: Report, *, page: bool | None = None) -> InternalError | None:
        """`page` is True to write the page, False to remove it as outdated, and None to leave it."""
        self.whole = report
        if (folder := self.folder) is None or self._part is None or os.getpid() != self._process:
            return self._failure
        try:
            own = replace(self._part, report=report)
            write_atomically(folder / PARTS / f"{own.name}.json", part_json(own))
            self.whole = joined(sorted([*_parts(folder, but=own.name), own], key=lambda part: part.name), report)
            write_atomically(folder / JSON, report_json(self.whole))
            if page is not None:
                with suppress(PermissionError):  # A reader has it open, on Windows.
                    (folder / PAGE).unlink(missing_ok=True)
        except OSError as error:
            return _unwritable(folder, error)
        except Exception as error:
            return internal_error("report", error)
        try:
            if page and not self._page_failed:
                write_atomically(folder / PAGE, report_html(self.whole))
        except Exception as error:
            logger.warning("trainguard could not write %s: %s", folder / PAGE, describe(error))
            self._page_failed = True
        return None

    def _choose(self, *, continues: bool, checkpoint: Path | None) -> None:
        self._run, self._failure = None, None
        if continues and self.output is not None:
            self._run = run_folder.to_continue(self.output, self._report_dir, before=_written(checkpoint))
        self._has_joined = self._run is not None
        if self._run is None:
            self._run = run_folder.create(self.output, self._report_dir)
            return
        folder = self._run.path
        (folder / PARTS).mkdir(exist_ok=True)
        if not any((folder / PARTS).glob("*.json")) and (folder / JSON).exists():  # As trainguard 0.1.0 left it.
            shutil.copyfile(folder / JSON, folder / PARTS / "0.json")
        if (earlier := _parts(folder)) and (folder / PAGE).exists():
            shutil.copyfile(folder / PAGE, folder / PARTS / f"{earlier[-1].name}.html")

    def _leave(self) -> None:
        folder, self._run, self._has_joined = self.folder, None, False
        assert folder is not None and self._part is not None
        with suppress(OSError):
            (folder / PARTS / f"{self._part.name}.json").unlink()
            if rest := _parts(folder):
                write_atomically(folder / JSON, report_json(joined(rest, rest[-1].report)))
                (folder / PAGE).unlink(missing_ok=True)
                (folder / PARTS / f"{rest[-1].name}.html").rename(folder / PAGE)


def stopping_error(folder: Path) -> Finding | None:
    """The error with which trainguard ended the run's last training, if it did."""
    with suppress(OSError):
        for part in [part for part in _parts(folder) if part.kind == "training"][-1:]:
            if part.stops_on_error and part.report._unfinished:
                return next((each for each in part.report.findings if each.severity == "error"), None)
    return None


def _parts(folder: Path, but: str = "") -> list[Part]:
    """Read anew each time, as an evaluation may run beside the training."""
    parts = []
    for path in sorted((folder / PARTS).glob("*.json")):
        with suppress(FileNotFoundError):
            if path.stem != but and (part := parse_part(path.stem, path.read_bytes())):
                parts.append(part)
    return parts


def _written(checkpoint: Path | None) -> float | None:
    with suppress(OSError):
        return None if checkpoint is None else (checkpoint / "trainer_state.json").stat().st_mtime
    return None


def _unwritable(place: Path | str, error: OSError) -> InternalError:
    return InternalError("report", f"{place} cannot be written: {error.strerror or error}")
