"""The README's snippets, run as they are written."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from tests import kit
from trainguard import cli

ROOT = Path(__file__).parents[1]


def blocks(language):
    tokens = MarkdownIt().parse((ROOT / "README.md").read_text(encoding="utf-8"))
    found = [token.content for token in tokens if token.type == "fence" and token.info == language]
    assert found, f"the README has no {language} block"
    return found


def needs_the_hub(word):
    if not word.endswith((".yaml", ".json")) or not (ROOT / word).is_file():
        return False
    name = yaml.safe_load((ROOT / word).read_text()).get("model_name_or_path", ".")
    return not (ROOT / name).exists()


def commands():
    lines = "".join(blocks("sh")).replace("\\\n", " ").splitlines()
    found = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("trainguard ")]
    assert found, "the README has no trainguard command"
    return [
        pytest.param(words, id=" ".join(words), marks=[pytest.mark.hub] if any(map(needs_the_hub, words)) else [])
        for words in found
    ]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[-1])
def test_a_python_block_runs(code, tmp_path):
    names = {
        "model": kit.model(),
        "args": kit.arguments(tmp_path / "trained"),
        "dataset": kit.rows(),
        "collator": kit.collate,
        "tokenizer": kit.tokenizer(),
    }
    exec(compile(code, "README.md", "exec"), names)
    if ".train()" in code:
        report = kit.saved_report(tmp_path / "trained")
        assert report["verdict"] == "pass"
        assert report["coverage"]["batches"] > 0


@pytest.mark.parametrize("words", commands())
def test_a_command_succeeds(words, capfd):
    if words[0] == "run":  # It takes its process over.
        status = subprocess.run([sys.executable, "-m", "trainguard", *words], timeout=600).returncode
    else:
        status = cli.run(words)
    printed = capfd.readouterr()
    assert status == 0, printed.out + printed.err
    assert printed.out.strip()
