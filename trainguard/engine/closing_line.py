"""The line that ends a guarded run."""

from pathlib import Path

from trainguard.core.wording import short_path
from trainguard.engine import run_folder
from trainguard.engine.report_files import ReportFiles
from trainguard.render.text import command_line, printable, summary_line


def closing_line(files: ReportFiles, *, can_verify: bool, saved: tuple[Path, bool] | None = None) -> str:
    """`saved` is the folder into which a hand-written loop has saved, and whether the weights in it are pickled."""
    line, folder = summary_line(files.whole), files.folder
    if folder is not None:
        line += f"; report in {short_path(folder)}"
    if folder is not None and can_verify:
        command = command_line("trainguard", "verify", *_arguments(folder, files.output, saved))
        model = "the saved model" if saved else "the model once it is saved"  # A script saves after this line.
        line += f"; to check {model}, run: {command}"
    return printable(line)


def _arguments(folder: Path, output: Path | None, saved: tuple[Path, bool] | None) -> list[str]:
    model, is_pickled = saved or (output, False)
    # A folder that is not known as the run's is matched by its weights, with any run that can be found.
    found = run_folder.runs() if model is None or is_pickled else run_folder.runs_of(model)[:1]
    arguments = ["SAVED_FOLDER" if model is None else short_path(model) if saved else str(model)]
    if is_pickled:
        arguments.append("--allow-pickle")
    return arguments if any(run.path == folder for run in found) else [*arguments, "--run", short_path(folder)]
