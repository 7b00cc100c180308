"""`trainguard rules`."""

from typing import Annotated

import typer

from trainguard.cli import output
from trainguard.core.catalogue import catalogue, families, unknown_rule


def command(
    name: Annotated[str | None, typer.Argument(metavar="[ID]", help="A rule to explain, or a family to list.")] = None,
) -> None:
    """List the rules, or explain one."""
    rules = catalogue()
    if name is None or name in families():
        output.text("\n\n".join(map(_listing, [name] if name else sorted(families()))))
    elif name in rules:
        rule = rules[name]
        output.text(f"{rule.id} ({rule.family}; {', '.join(rule.severities)})\n\n{rule.doc}")
    else:
        output.problem(str(unknown_rule(name, {*rules, *families()})))
        raise typer.Exit(2)


def _listing(family: str) -> str:
    width = max(map(len, catalogue()))
    rules = [rule for rule in catalogue().values() if rule.family == family]
    return "\n".join([family, *(f"  {rule.id:<{width}}  {rule.summary}" for rule in rules)])
