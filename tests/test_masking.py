"""No report quotes a token or a password, and ordinary text stays as it is."""

import html
import json
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainguard
from tests import kit
from trainguard import Finding, cli
from trainguard.core import masking
from trainguard.core.masking import masked, masked_data

ROOT = Path(__file__).parents[1]
SECRET = "c0rrect-h0rse-battery"
HUB_TOKEN = "hf_" + "aB3" * 12


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


@pytest.mark.parametrize(
    "text",
    [
        "train.py --hub_token {} --lr 1",
        "train.py --hub-token={}",
        "train.py --token {}",
        "Command '['python', '--wandb_api_key', '{}', '--lr']' failed",
        "Arguments(hub_token='{}', seed=1)",
        "login(token={})",
        '{{"db": {{"password": "{}"}}}}',
        '"{{\\"apiKey\\": \\"{}\\"}}"',
        "hub_token: {}\nseed: 1",
        "--set hub_token={}: it must be text",
        "AWS_SECRET_ACCESS_KEY={} python train.py",
        "PGPASSWORD={} psql",
        "cannot reach https://{}@example.org/data.csv",
        "git+https://{}@example.org/a.git",
        "GET https://example.org/a?x=1&token={}&y=2",
        "https://example.org/a?X-Amz-Signature={}",
        "Authorization: Bearer {}",
        "https://hooks.slack.com/services/{}",
    ],
)
def test_a_secret_is_known_by_what_stands_around_it(text):
    assert masked(text.format(SECRET)) == text.format("***")


@pytest.mark.parametrize("token", [HUB_TOKEN, "ghp_" + "a1" * 18, "sk-" + "a1" * 20, "AKIA" + "A1" * 8, HUB_TOKEN[:15]])
def test_a_token_is_known_by_its_shape(token):
    assert masked(f"refused {token}... again") == "refused ***... again"


@pytest.mark.parametrize("source", ["variable", "argument", "assignment", "setting"])
def test_a_secret_is_known_by_its_value_even_if_cut_off(monkeypatch, source):
    assert SECRET in masked(f"refused {SECRET}")
    if source == "variable":
        monkeypatch.setenv("MY_SERVICE_TOKEN", SECRET)
    elif source == "setting":
        masking.remember({"storage": [{"secret_key": SECRET}]})
    else:
        words = ["--password", SECRET] if source == "argument" else [f"hub_token={SECRET}"]
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
    assert masked(f"refused {SECRET}, and {SECRET[:14]}...") == "refused ***, and ***..."
    assert masked_data({"a": [(SECRET, 1)], "password": "x"}) == {"a": [("***", 1)], "password": "***"}


@pytest.mark.parametrize(
    "text",
    [
        "set pad_token=tokenizer.eos_token",
        "eos_token: '<|im_end|>' and --eos_token </s> --max_new_tokens 100",
        "the first token: 'w5', token=50256",
        "hub_token=None, token=True, --hub_token $HF_TOKEN, --use_auth_token --seed 1",
        "hub_token: it must be text",
        "call hf_hub_download or hf_AutoModelForCausalLM",
        "https://example.org/me@main and me@example.org",
        "label_key=column_2020",
    ],
)
def test_text_that_only_looks_like_a_secret_stays(text, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "example")
    monkeypatch.setenv("EOS_TOKEN", "<|im_end|>")
    monkeypatch.setenv("DB_PASSWORD", "tokenize")
    assert masked(text) == text


def test_the_rules_own_words_stay():
    pages = [path.read_text() for path in (ROOT / "docs/rules").glob("*.md")]
    assert len(pages) > 5 and [line for page in pages for line in page.splitlines() if masked(line) != line] == []


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(["--", "password", "token", "=", ": ", " ", "'", '"', "\\", "://", "@", "a1", "\n"])))
def test_no_text_around_it_uncovers_a_token(words):
    assert HUB_TOKEN[3:] not in masked(f"{''.join(words)} {HUB_TOKEN} {''.join(words)}")


def test_a_run_quotes_no_secret_anywhere(tmp_path, caplog):
    @trainguard.rule("test/quotes", severity="error")
    def quotes(context):
        yield Finding(message=f"{SECRET} was refused", location=SECRET, evidence={"sent": [SECRET]})

    class Passing(trainguard.TrainGuardCallback):
        def on_finding(self, finding):
            passed.append((finding.message, finding.evidence))

    passed, guard = [], Passing(rules=[quotes])
    with pytest.raises(trainguard.TrainGuardError) as caught:
        kit.trainer(tmp_path, args={"hub_token": SECRET}, callbacks=[guard]).train()
    files = [path.read_text() for path in kit.run_folder(tmp_path).rglob("*") if path.suffix in (".json", ".html")]
    texts = [str(caught.value), repr(guard.report), repr(passed), *files]
    assert sum("*** was refused" in text for text in texts) == 6
    assert not any(SECRET in text for text in [*texts, caplog.text])


def test_a_token_in_the_training_text_is_masked_across_its_pieces(tmp_path):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({letter: number for number, letter in enumerate("~^$ hf_aB3kept")}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="~", eos_token="$")
    data = [{"input_ids": tokenizer(f"kept {HUB_TOKEN} $").input_ids}] * 4
    kit.train(kit.trainer(tmp_path, data=data, processing_class=tokenizer, args={"max_steps": 1}), on_error="warn")
    shown = html.unescape(re.sub("<.*?>", "", (kit.run_folder(tmp_path) / "report.html").read_text()))
    assert "kept ***" in shown and "aB3" not in shown


@pytest.mark.parametrize("line", [f"hub_token: [{SECRET}]", f"hub_tokn: {HUB_TOKEN}", f"seed: {HUB_TOKEN}"])
def test_check_quotes_no_secret_of_the_config(tmp_path, capfd, line):
    (config := tmp_path / "job.yaml").write_text(f"{Path('configs/tiny-causal.yaml').read_text()}{line}\n")
    assert cli.run(["check", "--format", "json", "--html", str(page := tmp_path / "page.html"), str(config)]) == 1
    out, err = capfd.readouterr()
    assert json.loads(out)["findings"]
    assert not any(secret in out + err + page.read_text() for secret in (SECRET, HUB_TOKEN[3:15]))


def test_an_error_line_quotes_no_secret(capsys):
    assert cli.run(["run", f"https://me:{SECRET}@example.org/train"]) == 2
    assert "https://***@example.org/train" in capsys.readouterr().err
