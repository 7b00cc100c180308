"""Writes docs/rules/ from the rules' docstrings. `make docs` runs it."""

import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from itertools import groupby
from pathlib import Path

from trainguard.core.catalogue import catalogue, families
from trainguard.core.rule import SECTIONS, Rule

FOLDER = Path(__file__).parent / "rules"

_NOTICE = "<!-- Generated from the docstrings in trainguard/checks/*/rules/ by `make docs`. -->"
_HEADING = re.compile(rf"^({'|'.join([*SECTIONS, 'Reports'])}):")
_CODE_OR_MARKUP = re.compile(r"(`[^`]*`|https?://\S+)|([<*]|(?<!\w)_|_(?!\w))")


def pages() -> dict[str, str]:
    """The text of each page, by file name."""
    index = [
        "# Rules",
        f"{len(catalogue())} rules in {len(families())} families. `trainguard rules ID` prints the same text."
        " `select` and `ignore` take the id of a rule or the name of a family.",
    ]
    blocks = {"README.md": index}
    for family in sorted(families()):
        rules = [rule for _, rule in sorted(catalogue().items()) if rule.family == family]
        about = _prose((import_module(f"trainguard.checks.{family}").__doc__ or "").strip())
        index += [f"## [{family}]({family}.md)", about, _table(rules, f"{family}.md")]
        blocks[f"{family}.md"] = [
            f"# Rules: {family}",
            f"{about} See also [all the rules](README.md).",
            *(block for rule in rules for block in _section(rule)),
        ]
    return {name: "\n\n".join([_NOTICE, *parts]) + "\n" for name, parts in blocks.items()}


def _table(rules: list[Rule], page: str) -> str:
    lines = ["| Rule | Severity | Finds |", "| --- | --- | --- |"]
    for rule in rules:
        summary = _prose(rule.summary).replace("|", r"\|")
        lines.append(f"| [{rule.id}]({page}#{rule.id}) | {', '.join(rule.severities)} | {summary} |")
    return "\n".join(lines)


def _section(rule: Rule) -> Iterator[str]:
    yield f"## {rule.id}"
    yield f"{_prose(rule.summary)} Severity: {', '.join(rule.severities)}."
    for paragraph in rule.doc.split("\n\n")[1:]:
        for indented, lines in groupby(paragraph.splitlines(), key=lambda line: line.startswith("    ")):
            text = "\n".join(lines)
            yield f"```\n{textwrap.dedent(text)}\n```" if indented else _HEADING.sub(r"**\1:**", _prose(text))


def _prose(text: str) -> str:
    """Docstrings are plain text: outside code spans, `<eos>` is no tag and `__len__` is not bold."""
    return _CODE_OR_MARKUP.sub(lambda match: match[1] or f"\\{match[2]}", text)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
