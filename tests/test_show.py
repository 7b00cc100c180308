import json
import sys
from pathlib import Path

import pytest
import transformers

from tests import kit
from trainguard import cli
from trainguard.checks.labels.readers.token_decoder import TokenDecoder
from trainguard.core.facts.setup import TokenizerFacts

ASSETS = Path(__file__).parents[1] / "examples/assets"
COLLATORS = """
import torch

def packed(rows):
    ids = torch.tensor([[5, 6, 7, 8, 9, 10, 0, 0]] * len(rows))
    labels = ids.clone()
    labels[:, [0, 1, 3, 7]] = -100
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 0, 0]] * len(rows))
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": (ids != 0).long()}

def broken(rows):
    raise ValueError("no batch today")
"""
TEXTS = kit.texts()


@pytest.fixture
def show(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")
    Path("shown_collators.py").write_text(COLLATORS)

    def show(keys, *arguments, command="show"):
        Path("c.yaml").write_text(json.dumps(keys))
        status = cli.run([command, *arguments, "c.yaml"])
        out, err = capfd.readouterr()
        return status, [" ".join(line.replace("│", " ").split()) for line in out.splitlines()], err

    return show


def job(rows, kind="llama", auto="CausalLM", **keys):
    kit.model(kind, getattr(transformers, f"AutoModelFor{auto}")).config.save_pretrained("model")
    kit.tokenizer().save_pretrained("model")
    Path("train.json").write_text("\n".join(map(json.dumps, rows)))
    return {"model_name_or_path": "model", "train_file": "train.json", "cache_dir": "cache"} | keys


def causal():
    return job([{"text": text} for text in TEXTS], block_size=8)


def test_roles_and_borders_are_told_apart_without_colour(show):
    status, lines, _ = show(causal(), "--collator", "shown_collators:packed", "--rows", "1")
    assert status == 0
    assert lines[lines.index("") + 1 :] == [
        "batch 1, train row 0: 8 tokens (3 trained, 3 masked, 1 padding, 1 trained padding); 2 documents",
        "masked w5 w6",
        "trained w7",
        "---- document 2 ----",
        "masked w8",
        "trained w9 w10",
        "trained padding <pad>",
        "padding <pad>",
    ]


def test_rows_go_on_into_later_batches(show):
    _, lines, _ = show(causal(), "-n", "3", "--set", "per_device_train_batch_size=2")
    titles = [line.partition(":")[0] for line in lines if line.startswith("batch")]
    assert titles == ["batch 1, train row 0", "batch 1, train row 1", "batch 2, train row 2"]


def test_an_encoder_and_its_labels(show):
    rows = [{"text": text, "summary": "w7 w8" if at else "w9"} for at, text in enumerate(TEXTS)]
    _, lines, _ = show(job(rows, "t5", "Seq2SeqLM"), "--dialect", "seq2seq", "-n", "1")
    assert f"input {TEXTS[0]}" in lines
    assert lines[-2:] == ["trained w9", "masked -100"]


def test_a_class_label(show):
    rows = [{"sentence": text, "label": (at + 1) % 2} for at, text in enumerate(TEXTS)]
    keys = job(rows, "bert", "SequenceClassification", max_seq_length=32)
    _, lines, _ = show(keys, "--dialect", "classification", "-n", "1")
    assert lines[-3].endswith("; label 1")
    assert lines[-2:] == [f"input {TEXTS[0]}", f"padding <pad> x{32 - len(TEXTS[0].split())}"]


def test_a_batch_that_cannot_be_built_is_explained(show):
    status, lines, err = show(causal(), "--collator", "shown_collators:broken")
    assert (status, lines) == (2, [])
    assert "no batch today" in err


def test_check_writes_the_page(show):
    status, _, _ = show(causal(), "--html", "out/page.html", command="check")
    page = Path("out/page.html").read_text()
    assert status == 0
    assert all(part in page for part in ("batch 1, train row ", 'class="bar"', "it needs real training steps"))


def test_a_broken_pyproject_is_named(show):
    Path("pyproject.toml").write_text("[tool.trainguard")
    status, _, err = show({})
    assert status == 2 and "pyproject.toml cannot be read" in err


def test_check_says_when_it_cannot_write_the_page(show):
    status, _, err = show(causal(), "--html", "c.yaml/page.html", command="check")
    assert status == 2
    assert "c.yaml/page.html cannot be written" in err


def test_check_does_not_write_the_page_over_its_target(show):
    keys = causal()
    assert show(keys, "--html", "c.yaml", command="check")[0] == 2
    assert json.loads(Path("c.yaml").read_text()) == keys


def test_tokens_spell_their_text_and_split_characters_are_joined():
    source = transformers.AutoTokenizer.from_pretrained(ASSETS / "tiny-causal")
    facts = TokenizerFacts(len(source), None, None, frozenset(), {}, frozenset(), source)
    text = "the lamp 灯 is lit\n"
    assert "".join(t.text for t in TokenDecoder(facts).tokens(source.encode(text, add_special_tokens=False))) == text
