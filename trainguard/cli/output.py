"""What the commands print. Text is never read as markup."""

import os

from rich.console import Console
from rich.text import Text

from trainguard.core.report_data import TokenRow
from trainguard.render.text import printable
from trainguard.render.token_lines import rows_text

_STYLES = {
    r"(?m)^ *(error(\[.*?\])?|fail|failed with .*?):": "bold red",
    r"(?m)^ *(warning\[.*?\]|incomplete|passed with .*?|not checked):": "bold yellow",
    r"(?m)^note\[.*?\]:": "bold cyan",
    r"(?m)^did it learn\? [\w ]+:": "bold",
    r"(?m)^pass:": "bold green",
    r"(?m)^(  (where|fix):|during training:.*)": "dim",
}


def text(content: str, *, stderr: bool = False) -> None:
    console = _console(stderr=stderr)
    styled = Text(printable(content).encode(console.encoding, "backslashreplace").decode(console.encoding))
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    console.print(styled)


def problem(message: str) -> None:
    text(f"error: {message}", stderr=True)


def rows(token_rows: list[TokenRow]) -> None:
    console = _console()
    if console.encoding.startswith("utf"):
        console.print(rows_text(token_rows, console.width))
    else:
        text(rows_text(token_rows, console.width, "|").plain)


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, soft_wrap=True, color_system=None if os.environ.get("NO_COLOR") else "auto")
