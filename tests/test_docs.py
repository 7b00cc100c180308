import dataclasses
import inspect
import re
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

import trainguard
from docs import rule_pages
from trainguard import cli
from trainguard.core import settings
from trainguard.core.findings import Finding

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("callbacks/*.md")])
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to the headings."""
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def dead_links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
            yield link


def test_the_rule_pages_are_current():
    written = {page.name: page.read_text(encoding="utf-8") for page in rule_pages.FOLDER.glob("*.md")}
    assert written == rule_pages.pages(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_dead(page):
    assert list(dead_links(page)) == []


def test_a_dead_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](page.md#other) ![c](gone.png) `[d](code)` [e](https://e.invalid)")
    assert list(dead_links(page)) == ["page.md#other", "gone.png"]


def test_every_public_name_flag_and_setting_is_in_the_manual():
    commands = typer.main.get_command(cli.app).commands
    options = [each for command in commands.values() for each in command.params if each.param_type_name == "option"]
    names = [
        *trainguard.__all__,
        *(f"trainguard {command}" for command in commands),
        *(flag for option in options for flag in option.opts),
        *(f"`{name}`" for name in inspect.signature(settings.resolve).parameters),
        *(f"`{field.name}`" for field in dataclasses.fields(Finding)),
    ]
    assert [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", MANUAL)] == []


def test_the_design_page_lists_the_layers_in_their_order():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    section = (ROOT / "docs/design.md").read_text(encoding="utf-8").partition("## Layers")[2].partition("\n## ")[0]
    listed = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in section.splitlines() if line.startswith("| `")]
    assert listed == [layer.split(" | ") for layer in contract["layers"]]


def test_the_code_names_only_pages_that_exist():
    folders = ("trainguard", "benchmarks", "sweeps", "callbacks", "examples", "tests")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []
