"""Recipes for TRL's GRPO, RLOO, KTO and reward commands."""

import json
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from tests import kit
from tests.checks.rewards.runs import needs_trl_1
from tests.preflight import jobs
from tests.preflight.jobs import check, found, mixture
from trainguard import cli

pytestmark = pytest.mark.usefixtures("in_jobs_folder")

REWARDS = """
def length(completions, **kwargs):
    return [float(len(text)) for text in completions]

def graded(completions, solution, **kwargs):
    return [0.0] * len(solution)
"""


@pytest.fixture(autouse=True)
def _own_rewards(in_jobs_folder, monkeypatch):
    Path("own_rewards.py").write_text(REWARDS)
    monkeypatch.setattr(sys, "path", list(sys.path))


def grpo(**keys):
    return mixture("prompts", reward_funcs=["own_rewards.length"], num_generations=4, max_completion_length=4) | keys


def run(*arguments):
    with redirect_stdout(StringIO()) as out:
        return cli.run(list(arguments)), out.getvalue()


def write_rows(name, change):
    rows = [change(json.loads(line)) for line in Path(f"{name}.json").read_text().splitlines()]
    Path("changed.json").write_text("".join(json.dumps(row) + "\n" for row in rows))


VALID = {
    "trl-grpo": grpo(beta=0.04),
    "trl-rloo": grpo(normalize_advantages=True),
    "trl-kto": mixture("thumbs", beta=0.1, max_length=64),
    "trl-reward": mixture("pairs", center_rewards_coefficient=0.01),
}


@pytest.mark.parametrize("dialect", VALID)
def test_a_valid_recipe_passes_and_trains(dialect, tmp_path):
    config = VALID[dialect] | {"max_steps": 2, "use_cpu": True, "bf16": False, "report_to": "none"}
    report = check(config | {"output_dir": str(tmp_path / "out")})
    assert (report["verdict"], found(report, "error", "warning")) == ("pass", [])
    assert report["coverage"]["summary"]["dialect"].startswith(dialect) and "token-id-out-of-range" in report["checked"]
    assert ("reward-function-fails" in report["checked"]) == ("reward_funcs" in config)
    from trainguard.training import train_config

    assert train_config.main(["job.json"]) == 0
    assert kit.saved_report(tmp_path / "out")["verdict"] == "pass"


def test_vllm_is_switched_off_and_a_reward_model_has_no_weights():
    report = check(grpo(use_vllm=True, reward_model_name_or_path="bert-two-classes", beta=0.04))
    assert (report["verdict"], found(report, "error", "warning")) == ("pass", [])
    assert any("use_vllm" in entry["reason"] for entry in report["skipped"])


@pytest.mark.parametrize(
    ("keys", "rule", "text"),
    [
        ({"reward_funcs": ["own_rewards.graded"]}, "reward-function-fails", "'solution'"),
        ({"reward_funcs": ["think_format_reward"]}, "reward-function-fails", "to be a list of messages"),
        ({"reward_funcs": ["think_format_rewrd"]}, "config-value-invalid", "Change it to think_format_reward"),
        ({"reward_funcs": ["own_rewards.lenght"]}, "config-value-invalid", "Correct the import path"),
        ({"reward_funcs": ["own_reward.length"]}, "config-value-invalid", "Correct the import path"),
        ({"reward_funcs": "own_rewards.length"}, "config-value-invalid", "Set reward_funcs: [own_rewards.length]"),
        ({"reward_funcs": None}, "config-conflict", "has no reward"),
        ({"reward_weights": [1.0, 2.0]}, "config-conflict", "reward weights"),
        ({"num_generations": 3}, "config-conflict", "divisible"),
        ({"num_generations": 16, "num_processes": 3}, "config-conflict", "divisible"),
        ({"datasets": mixture("questions")["datasets"]}, "column-missing", "'prompt'"),
    ],
)
def test_a_broken_recipe_fails(keys, rule, text):
    report = check(grpo(**keys))
    assert found(report, "error", "warning") == [rule] and report["verdict"] == "fail"
    assert text in json.dumps([[each["message"], each["fix"]] for each in report["findings"]])


@pytest.mark.parametrize(("keys", "warnings"), [({"num_processes": 2}, []), ({}, ["config-conflict"])])
def test_groups_that_several_processes_fill(keys, warnings):
    report = check(grpo(num_generations=16, **keys))
    assert (report["verdict"], found(report, "error", "warning")) == ("pass", warnings)


def test_the_steps_count_each_prompt_once_for_each_completion():
    assert check(grpo(num_train_epochs=1))["coverage"]["summary"]["steps"].endswith("6 optimizer steps")


def test_a_projects_own_keys_and_rewards_are_told_from_typos():
    own = {"system_prompt": "w9", "hub_model_revision": "main", "repetition_max_penalty": -1, "max_completion_len": 9}
    report = check(grpo(reward_funcs=["accuracy", "format", "accuracy_reward_v2"], lerning_rate=1e-6, **own))
    severities = {each["evidence"]["key"]: each["severity"] for each in report["findings"] if "key" in each["evidence"]}
    assert severities == dict.fromkeys(own, "note") | {"lerning_rate": "error"}
    skipped = [entry["reason"].split()[0] for entry in report["skipped"] if entry["rule"] == "reward-function-fails"]
    assert skipped == ["accuracy", "format", "accuracy_reward_v2"]


def test_keys_are_checked_under_the_scripts_own_module():
    Path("job.yaml").write_text(json.dumps(grpo(learning_rat=1e-5, use_vllm=True, output_dir="out", bf16=False)))
    status, text = run("check", "--format", "json", "-m", "trl.scripts.grpo", "--config", "job.yaml")
    report = json.loads(text)
    assert (status, found(report, "error", "warning")) == (1, ["unknown-config-key"])
    assert report["coverage"]["rows"] == 12


@needs_trl_1
def test_kto_labels_that_are_text():
    write_rows("thumbs", lambda row: row | {"label": str(row["label"]).lower()})
    report = check(mixture("changed", beta=0.1))
    assert (report["verdict"], found(report, "error", "warning")) == ("fail", ["labels-degenerate"])


@needs_trl_1
def test_rows_that_kto_drops():
    write_rows("thumbs", lambda row: row | {"prompt": "w9 " * 40} if row["prompt"] < "w3" else row)
    assert found(check(mixture("changed", beta=0.1, max_length=32)), "error", "warning") == ["rows-dropped"]


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (mixture("chats"), "set assistant_only_loss to"),
        (mixture("chats", packing=True, packing_strategy="wrapped"), "set assistant_only_loss to"),
        (mixture("chats", completion_only_loss=True), "completion_only_loss has no effect"),
        (mixture("answers", completion_only_loss=False), "set completion_only_loss to"),
        (mixture("answers"), ""),
        (mixture("text", packing=False), ""),
    ],
)
def test_the_summary_says_when_prompts_are_in_the_loss(config, says):
    line = check(config)["coverage"]["summary"].get("loss", "")
    assert ("prompts are in the loss" in line) == bool(says) and says in line


def test_show_prints_a_prompt_as_the_policy_gets_it():
    write_rows(
        "prompts",
        lambda row: {"prompt": [{"role": "user", "content": "w20 w21"}, {"role": "user", "content": row["prompt"]}]},
    )
    Path("job.json").write_text(json.dumps(grpo(datasets=mixture("changed")["datasets"])))
    status, text = run("show", "-n", "1", "job.json")
    tokens = [word for word in text.split("continues")[1].replace("│", " ").split() if word.startswith(("w", "<"))]
    assert status == 0 and [word for word in tokens if word != "<pad>"][:4] == ["w5", "w20", "w21", "</s>"]
    assert tokens[-1] == "w6"


def test_show_prints_a_pair_side_by_side():
    Path("job.json").write_text(json.dumps(jobs.mixture("pairs", beta=0.1)))
    status, text = run("show", "-n", "1", "job.json")
    assert status == 0 and ["chosen", "rejected"] in [
        line.replace("_input_ids", "").split() for line in text.splitlines()
    ]
