"""The README's commands, and the Python blocks of the README and the manual, run as they are written."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from markdown_it import MarkdownIt
from torch.utils.data import DataLoader
from transformers import Trainer

import trainguard
from tests import kit
from trainguard import cli

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
SCRIPT = f"""
import sys

sys.path.insert(0, {str(ROOT)!r})
from tests import kit

trainer = kit.trainer("out", processing_class=kit.tokenizer())
trainer.train()
trainer.save_model()
"""


def blocks(page, language):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token for token in tokens if token.type == "fence" and token.info == language]


def python_blocks():
    assert blocks(README, "python")
    pages = [README, *sorted(ROOT.glob("docs/*.md"))]
    return [
        pytest.param(block.content, id=f"{page.name}:{block.map[0] + 1}")
        for page in pages
        for block in blocks(page, "python")
    ]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", python_blocks())
def test_a_python_block_runs(code, tmp_path):
    """A block may use these names without defining them."""
    model = kit.model().train()
    names = {
        "trainguard": trainguard,
        "Trainer": Trainer,
        "DataLoader": DataLoader,
        "model": model,
        "args": kit.arguments(tmp_path / "trained"),
        "dataset": kit.rows(),
        "collator": kit.collate,
        "tokenizer": kit.tokenizer(),
        "trainer": kit.trainer(tmp_path / "trained", processing_class=kit.tokenizer()),
        "accelerator": Accelerator(cpu=True),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loader": DataLoader(kit.rows(), batch_size=4, collate_fn=kit.collate),
        "rope_2d": lambda tokens, positions: tokens,
    }
    exec(compile(code, "snippet", "exec"), names)
    if ".train()" in code:
        report = kit.saved_report(tmp_path / "trained")
        assert report["verdict"] == "pass"
        assert report["coverage"]["batches"] > 0
    if "trainguard.watch" in code:
        for _ in range(4):
            model(**kit.padded(kit.rows(2)))
        assert kit.loud(names["watched"].report) == ["inference-setup-wrong"]
    elif "guard.watch" in code:
        report = names.pop("guard").report
        assert (report.verdict, kit.loud(report), report.coverage.batches) == ("pass", [], 4)
    if "@rule" in code:
        built = kit.trainer(tmp_path / "short", data=kit.rows(shortest=3, longest=3), callbacks=[names["callback"]])
        built.train()
        assert "team/short-rows" in kit.loud(names["callback"].report)


def test_the_manuals_smallest_config_passes(capfd):
    pytest.importorskip("trl")
    page = ROOT / "docs/before-training.md"
    kit.model(max_position_embeddings=512).config.save_pretrained("model")
    template = "{% for m in messages %}{{ m.role }} w5 {{ m.content }} </s> {% endfor %}"
    kit.tokenizer(chat_template=template).save_pretrained("model")
    recipe = blocks(page, "yaml")[0].content.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./model")
    Path("recipe.yaml").write_text(recipe, encoding="utf-8")
    Path("chats.jsonl").write_text(blocks(page, "json")[0].content, encoding="utf-8")
    assert cli.run(["check", "recipe.yaml"]) == 0
    assert "dialect: trl-sft" in capfd.readouterr().out


def test_the_commands_succeed_in_their_order(capfd):
    Path("train.py").write_text(SCRIPT, encoding="utf-8")
    lines = "".join(block.content for block in blocks(README, "sh")).splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("trainguard ")]
    assert [words[0] for words in commands] == ["check", "run", "verify"]
    for words in commands:
        if words[0] == "run":  # It takes its process over.
            status = subprocess.run([sys.executable, "-m", "trainguard", *words], timeout=600).returncode
        else:
            status = cli.run(words)
        printed = capfd.readouterr()
        assert status == 0, printed.out + printed.err
        assert "pass: no findings" in printed.out + printed.err
    assert "step 4" in printed.out
