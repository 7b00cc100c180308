import json
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import pytest

from trainguard import cli
from trainguard.core.catalogue import catalogue

ASSETS = Path(__file__).parents[2] / "examples/assets"
COLLATORS = """
import os
import torch

print("noise from print")
os.write(1, b"noise from the descriptor")

def aliasing(rows):
    print("noise from the collator")
    input_ids = torch.tensor([row["input_ids"] + [0] for row in rows])
    labels = input_ids
    labels[labels == 0] = -100
    return {"input_ids": input_ids, "labels": labels}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("c.yaml").write_text(
        f"model_name_or_path: {ASSETS / 'tiny-causal'}\ntrain_file: {ASSETS / 'lighthouse.txt'}\nblock_size: 32\n"
    )


@pytest.fixture
def check(capfd):
    def check(*arguments):
        status = cli.run(["check", "--format", "json", *arguments])
        return status, json.loads(capfd.readouterr().out)

    return check


def rules_in(report):
    return {finding["rule"] for finding in report["findings"]}


def test_a_healthy_config_passes_and_leaves_nothing(capfd):
    assert cli.run(["check", "c.yaml"]) == 0
    assert capfd.readouterr().out.splitlines()[-1].startswith("pass: no findings")
    assert [path.name for path in Path().iterdir()] == ["c.yaml"]


def test_max_rows_limits_the_coverage(check):
    (_, whole), (status, part) = check("c.yaml"), check("--max-rows", "8", "c.yaml")
    assert (status, part["coverage"]["rows"]) == (0, 8)
    assert whole["coverage"]["rows"] > 8


def test_a_block_longer_than_the_position_table_fails(check):
    status, report = check("c.yaml", "--set", "block_size=200")
    assert (status, rules_in(report)) == (1, {"position-out-of-range"})


def test_a_tokenizer_larger_than_the_embedding_fails(check):
    config = json.loads((ASSETS / "tiny-causal/config.json").read_text())
    Path("small").mkdir()
    Path("small/config.json").write_text(json.dumps(config | {"vocab_size": 300}))
    status, report = check("c.yaml", "--set", "config_name=small")
    assert status == 1 and "token-id-out-of-range" in rules_in(report)


def test_a_misspelt_key_fails_and_the_rest_is_still_checked(check):
    status, report = check("c.yaml", "--set", "lerning_rate=1")
    (finding,) = report["findings"]
    assert (status, finding["location"], finding["fix"]) == (1, "--set lerning_rate", "Rename it to learning_rate")
    assert report["coverage"]["rows"] > 0


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_all_after_a_script_is_the_scripts(check, target):
    theirs = ["--strict", "--format", "x", "-m", "--", "--help", "other.py"]
    Path("train.py").write_text(f"import sys\nsys.exit(7 if sys.argv[1:] == {theirs} else 1)\n")
    status, report = check("--max-rows", "4", *target, *theirs)
    assert "exited with status 7" in report["incomplete_reasons"][0]
    assert (status, report["verdict"]) == (2, "incomplete")


@pytest.mark.parametrize("configs", [["c.yaml"], ["c.yaml", "d.yaml"]])
def test_a_check_that_fails_by_strict_does_not_say_that_it_passed(check, configs, capfd):
    Path("noisy_collators.py").write_text(COLLATORS)
    Path("d.yaml").write_text(Path("c.yaml").read_text())
    assert cli.run(["check", *configs, "--collator", "noisy_collators:aliasing", "--strict"]) == 1
    printed = "".join(capfd.readouterr())
    assert "failed with 1 warning" in printed and "strict is set" in printed and "passed with" not in printed


def test_the_users_collator_with_strict_and_ignore(check):
    Path("noisy_collators.py").write_text(COLLATORS)
    arguments = ["c.yaml", "--collator", "noisy_collators:aliasing"]
    status, report = check(*arguments)
    assert (status, rules_in(report)) == (0, {"labels-alias-inputs"})
    assert check(*arguments, "--strict")[0] == 1
    assert check(*arguments, "--strict", "--ignore", "labels-alias-inputs,layout")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "No such file"),
        (["c.yaml", "--set", "train_file=absent.txt"], "'absent.txt' does not exist"),
        (["c.yaml", "--set", "model_name_or_path=./absent"], "'./absent' does not exist"),
        (["c.yaml", "--set", "model_name_or_path=nobody/no-model"], "cannot load the model 'nobody/no-model'"),
        (["c.yaml", "--ignore", "labels-alias-input"], "labels-alias-inputs"),
        (["c.yaml", "--collator", "absent:collate"], "No module named"),
        (["c.yaml", "--max-rows", "0"], "--max-rows"),
        (["c.yaml", "--frobnicate"], "--frobnicate"),
        (["c.yaml", "--dialect", "trl"], "trl-sft"),
        (["c.yaml", "seed=1"], "--set"),
        (["--set", "seed=1", "train.py"], "not with a script"),
        ([], "CONFIG"),
    ],
)
def test_bad_input_exits_2_with_one_line(check, capfd, monkeypatch, arguments, message):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    datasets.disable_progress_bars()  # The command can do so only if it is the first to import the library.
    assert cli.run(["check", *arguments]) == 2
    out, err = capfd.readouterr()
    assert all(line.startswith("dialect: ") for line in out.splitlines())
    assert message in err and err.count("\n") == 1
    status, report = check(*arguments)
    assert (status, report["verdict"]) == (2, "incomplete")
    assert message in report["skipped"][0]["reason"]


@pytest.mark.parametrize("content", ["", "too short\n"])
def test_an_empty_data_set_fails(check, content):
    Path("a.txt").write_text(content)
    status, report = check("c.yaml", "--set", "train_file=a.txt")
    assert (status, report["verdict"], rules_in(report)) == (1, "fail", {"batch-build-failed"})


def test_users_text_stays_text_and_no_color_holds(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    cli.run(["check", "[red]:smile:\x1b[2J.yaml"])
    err = capfd.readouterr().err
    assert "\x1b[" in err and "[red]:smile:\\x1b[2J.yaml" in err
    monkeypatch.setenv("NO_COLOR", "1")
    cli.run(["check", "absent.yaml"])
    assert "\x1b" not in capfd.readouterr().err


def test_rules_lists_and_explains(capfd):
    assert cli.run(["rules"]) == 0
    assert set(catalogue()) <= set(capfd.readouterr().out.split())
    assert cli.run(["rules", "token-id-out-of-range"]) == 0
    assert catalogue()["token-id-out-of-range"].doc in capfd.readouterr().out
    assert cli.run(["rules", "token-out-of-range"]) == 2
    assert "token-id-out-of-range" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["rules"], 0),
        (["check", "absent.yaml"], 2),
        (["check", "c.yaml", "--set", "stage=sft", "--set", "cutoff_len=8"], 2),
    ],
)
def test_quick_answers_import_no_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "trainguard", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "typer" in imported and "torch" not in imported


def test_verbose_gives_the_status_of_every_rule(capfd):
    assert cli.run(["check", "c.yaml"]) == 0
    short = capfd.readouterr().out
    assert cli.run(["check", "c.yaml", "--verbose"]) == 0
    full = capfd.readouterr().out
    assert "during training: use TrainGuardCallback" in short
    assert "not applicable" not in short and "assumed: " not in short
    assert [rule for rule in catalogue() if rule not in full] == []
    assert short.splitlines()[-1] == full.splitlines()[-1]
