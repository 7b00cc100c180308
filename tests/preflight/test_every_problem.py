"""One fault of a config does not hide the others."""

import json
import shutil
from pathlib import Path

import pytest

from tests import kit
from tests.preflight.jobs import check, files, found, mixture
from trainguard import cli

pytestmark = pytest.mark.usefixtures("in_jobs_folder")
FAST = ("--ignore", "layout,saved,save-would-fail,memory-would-not-fit")
SLIPS = {"learning_rate": 0.2, "use_peft": True, "lora_target_modules": ["q_proj", "v_prj"]}
WARNINGS = {"config-value-implausible", "lora-target-unmatched"}


def sft(config):
    pytest.importorskip("trl")
    return check(config, "--dialect", "trl-sft", *FAST)


def errors(report):
    return {each["evidence"]["key"]: each["fix"] for each in report["findings"] if each["severity"] == "error"}


def reasons(report):
    return " ".join(entry["reason"] for entry in report["skipped"])


def test_a_missing_chat_template_hides_neither_the_settings_nor_the_data():
    Path(shutil.copytree("llama", "base"), "chat_template.jinja").unlink()
    Path("leaky").mkdir()
    for split in ("train", "test"):
        shutil.copy("chats.json", f"leaky/{split}.json")
    report = sft({"model_name_or_path": "base", "dataset_name": "leaky", "eval_strategy": "epoch"} | SLIPS)
    assert errors(report)["chat_template_path"].startswith("Set chat_template_path")
    assert set(found(report, "warning")) == {*WARNINGS, "eval-overlaps-train"}
    assert {each["count"] for each in report["findings"]} == {1}


def test_refused_settings_are_left_out_one_after_the_other():
    pytest.importorskip("trl", "1.0", reason="older releases take an unknown eos_token for the unknown token")
    refused = {"eos_token": "<nope>", "lora_task_type": "CASUAL_LM", "eval_strategy": "epoch", "max_stepz": 3}
    report = sft(mixture("chats", **SLIPS, **refused))
    assert errors(report).keys() == {"eos_token", "lora_task_type", "dataset_test_split", "max_stepz"}
    assert set(found(report, "warning")) == WARNINGS
    assert "checked without max_stepz, lora_task_type, eval_strategy, eos_token" in reasons(report)
    assert "forward-failed" in {*report["checked"], *(each["rule"] for each in report["skipped"])}
    assert report["coverage"]["batches"] and "any input to check" not in reasons(report)


def test_a_refusal_that_follows_from_a_misspelt_key_is_no_finding():
    report = sft(mixture("chats", eval_strategy="epoch", dataset_tset_split="train"))
    assert found(report, "error", "warning") == ["unknown-config-key"]
    assert report["coverage"]["batches"]


def test_rows_that_are_all_cut_off_are_not_an_empty_dataset_too():
    assert set(found(report := sft(mixture("answers", max_length=2)), "error")) == {"answers-truncated"}
    assert report["coverage"]["batches"] or "fix answers-truncated first" in reasons(report)  # TRL 0.x keeps the rows.
    assert "any input to check" not in reasons(report)
    assert not any("remove the long rows" in each["fix"] for each in report["findings"])


def test_rows_that_were_read_count_as_checked_without_a_batch(capfd):
    pytest.importorskip("trl", "1.0", reason="older releases keep rows that have no answer")
    skipped = {entry["rule"]: entry["reason"] for entry in sft(mixture("answers", max_length=2))["skipped"]}
    assert "the trainer dropped every training row; fix answers-truncated first" in skipped["inputs-degenerate"]
    assert cli.run(["check", "--dialect", "trl-sft", *FAST, "job.json"]) == 1
    assert capfd.readouterr().out.endswith("checked 12 rows, but no batch\n")


def test_a_missing_model_hides_neither_the_settings_nor_a_broken_file():
    report = check({"model_name_or_path": "./absent", "train_file": "broken.json", "block_size": 8, "learning_rate": 2})
    assert found(report, "error", "warning") == ["config-value-implausible", "data-file-unreadable"]
    assert "./absent" in reasons(report)


def test_a_missing_file_does_not_hide_a_broken_model():
    Path("no-model").mkdir()
    report = check(files("no-model", "absent", block_size=8))
    assert report["verdict"] == "incomplete"
    assert "absent.json" in reasons(report) and "has no config.json" in reasons(report)


def test_duplicates_are_counted_before_the_rows_are_packed():
    texts = kit.texts(60, shortest=10)
    Path("copies.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts + texts[:1] * 60))
    report = sft(mixture("copies", packing=True, max_length=32))
    (finding,) = [each for each in report["findings"] if each["rule"] == "inputs-degenerate"]
    assert finding["message"].startswith("One row makes up 51% of the training data")


@pytest.mark.parametrize(
    ("model", "targets", "words"),
    [
        ("llama", ["q_prj", "v_prj"], "Did you mean 'q_proj' and 'v_proj'?"),
        ("llama", ["q_prj"], "Did you mean 'q_proj'?"),
        ("llama", ["q_proj", "mlp"], "layers: down_proj, gate_proj, k_proj, o_proj, q_proj, up_proj, v_proj"),
        ("gpt2", ["query", "value"], "layers: c_attn, c_fc, c_proj"),
    ],
)
def test_refused_lora_targets_get_the_models_linear_layers(model, targets, words):
    report = sft(mixture("chats", model, use_peft=True, lora_target_modules=targets))
    assert errors(report)["lora_target_modules"].endswith(words)


def test_a_missing_template_file_says_where_it_was_looked_for():
    (finding,) = (each for each in sft(mixture("chats", chat_template_path="gone.jinja"))["findings"])
    assert f"does not exist (paths are relative to {Path.cwd()})" in finding["message"]
