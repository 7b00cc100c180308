"""The line that ends a guarded run."""

from pathlib import Path

from trainguard.engine import run_folder
from trainguard.engine.report_files import ReportFiles
from trainguard.render.text import command_line, printable, summary_line


def closing_line(files: ReportFiles, *, can_verify: bool) -> str:
    line, folder = summary_line(files.whole), files.folder
    if folder is not None:
        line += f"; report in {_short(folder)}"
    if folder is not None and can_verify and files.output is not None:
        is_found = any(run.path == folder for run in run_folder.runs_of(files.output)[:1])
        command = ["trainguard", "verify", str(files.output), *([] if is_found else ["--run", _short(folder)])]
        line += f"; once the model is saved, run: {command_line(*command)}"
    return printable(line)


def _short(folder: Path) -> str:
    try:
        return str(folder.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(folder)
