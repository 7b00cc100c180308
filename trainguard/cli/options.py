"""The options that several subcommands have."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trainguard.preflight.dialects.detect import NAMES


class Format(StrEnum):
    text = "text"
    json = "json"
    github = "github"
    junit = "junit"


SelectOption = Annotated[
    list[str] | None,
    typer.Option(metavar="RULE", help="Run only these rules or rule families. Repeatable, or comma-separated."),
]
IgnoreOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RULE", help="Turn off these rules or families, besides those in pyproject.toml. Comma-separated."
    ),
]
VerboseOption = Annotated[bool, typer.Option("--verbose", help="Show all details, and the status of every rule.")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config value. Repeatable.")
]
CollatorOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="A custom data collator, imported from the working directory.")
]
DialectOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"The program that the config is for, detected by default: {', '.join(NAMES)}."),
]
FormatOption = Annotated[
    Format, typer.Option("--format", help="The output format: text, JSON, GitHub annotations or JUnit XML.")
]
PageOption = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write an HTML report.")]
StrictOption = Annotated[
    bool | None, typer.Option("--strict/--no-strict", help="Exit with 1 on warnings too.", show_default=False)
]


def misplaced_option(context: typer.Context, target: str, arguments: Sequence[str]) -> str:
    """A hint for a program that fails, if its arguments hold one of this command's options. Otherwise empty."""
    own = {name for each in context.command.params for name in (*each.opts, *each.secondary_opts) if name[:2] == "--"}
    name = next((name for each in arguments if (name := each.partition("=")[0]) in own), None)
    return f"{name} was passed to {target}; trainguard's own options go before {target}" if name else ""


def is_script(target: str) -> bool:
    return target.lower().endswith(".py")
