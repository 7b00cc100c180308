"""The options that several subcommands have."""

from typing import Annotated

import typer

from trainguard.preflight.dialects import DIALECTS

IgnoreOption = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Rule ids or families to skip. Repeat it, or use commas.")
]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config.")
]
CollatorOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your collator, imported from the working directory.")
]
DialectOption = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"Read the config as one of {', '.join(DIALECTS)}.")
]
