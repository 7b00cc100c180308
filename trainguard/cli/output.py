"""What the commands print. Text is never read as markup."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.text import Text

from trainguard.findings import Report
from trainguard.render.json_report import report_json
from trainguard.render.text import printable

_STYLES = {
    r"(?m)^(error(\[.*?\])?|fail):": "bold red",
    r"(?m)^(warning\[.*?\]|incomplete):": "bold yellow",
    r"(?m)^(note\[.*?\]|not checked):": "bold cyan",
    r"(?m)^pass:": "bold green",
    r"(?m)^  (where|fix):": "dim",
}


def text(content: str, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True, color_system=None if os.environ.get("NO_COLOR") else "auto")
    styled = Text(printable(content).encode(console.encoding, "backslashreplace").decode(console.encoding))
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    console.print(styled)


def problem(message: str) -> None:
    text(f"error: {message}", stderr=True)


def json(report: Report) -> None:
    print(report_json(report))


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send all that libraries, the user's code and their child processes print to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
