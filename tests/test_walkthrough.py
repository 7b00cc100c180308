"""A new user's first hour: from a faulty LoRA recipe, through the fixes that the findings propose, to a clean run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from docs import quick_start
from tests import kit

CHATS = Path(__file__).parents[1] / "examples/assets/keeper-chat.jsonl"

RECIPE = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "datasets": [{"path": "json", "data_files": "chat.jsonl"}],
    "max_length": 40,
    "evaluation_strategy": "no",
    "use_peft": True,
    "lora_target_modules": ["q_proj", "v_proj"],
    "output_dir": "tuned",
    "per_device_train_batch_size": 2,
    "learning_rate": 2e-4,
    "max_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
}


def trainguard(folder, *arguments, status):
    command = [sys.executable, "-m", "trainguard", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr)
    assert done.returncode == status
    return done.stdout


def with_roles(chats, renames):
    for old, new in renames:
        chats = chats.replace(f'"role": "{old}"', f'"role": "{new}"')
    return chats


def fixes(report):
    return {finding["rule"]: finding["fix"] for finding in report["findings"] if finding["severity"] != "note"}


@pytest.mark.hub
def test_the_quick_start_shows_what_its_commands_print(tmp_path):
    pytest.importorskip("trl")
    page = quick_start.PAGE.read_text(encoding="utf-8")
    assert {command.split()[1] for command in quick_start.commands(page)} == {"check", "show", "run", "verify"}
    real = quick_start.with_real_output(page, tmp_path)
    assert quick_start.without_times(page) == quick_start.without_times(real), "run `python -m docs.quick_start`"


@pytest.mark.hub
def test_the_proposed_fixes_lead_to_a_clean_run(tmp_path):
    pytest.importorskip("trl")

    def check(recipe, chats, status):
        (tmp_path / "sft.yaml").write_text(yaml.safe_dump(recipe))
        (tmp_path / "chat.jsonl").write_text(chats)
        return fixes(json.loads(trainguard(tmp_path, "check", "--format", "json", "sft.yaml", status=status)))

    recipe = dict(RECIPE)
    chats = with_roles(CHATS.read_text(), [("user", "human"), ("assistant", "gpt")])
    proposed = check(recipe, chats, status=1)
    assert proposed.keys() == {"unknown-config-key", "chat-role-unknown", "answers-truncated"}

    recipe[re.match(r"Rename it to (\w+)", proposed["unknown-config-key"])[1]] = recipe.pop("evaluation_strategy")
    recipe["max_length"] = int(re.match(r"Set max_length to (\d+)", proposed["answers-truncated"])[1])
    chats = with_roles(chats, re.findall(r"'(\w+)' to '(\w+)'", proposed["chat-role-unknown"]))
    assert check(recipe, chats, status=0) == {}

    trainguard(tmp_path, "run", "-m", "trl.scripts.sft", "--config", "sft.yaml", status=0)
    (written,) = tmp_path.glob(".trainguard/*/report.json")
    report = json.loads(written.read_text())
    assert fixes(report) == {}
    assert report["verdict"] == "pass"
    assert report["coverage"]["batches"] == 2
    assert (tmp_path / "tuned/adapter_model.safetensors").exists()


@pytest.mark.hub
@pytest.mark.parametrize("reward", ["brevity", "mentions_the_sea"])
def test_a_grpo_run_from_its_check_to_its_report(tmp_path, reward):
    pytest.importorskip("trl")
    root, changes = CHATS.parents[2], [f"output_dir={tmp_path}", f"reward_funcs=[examples.rewards.{reward}]"]
    recipe = ["configs/smollm2-grpo-lora.yaml", *(part for change in changes for part in ("--set", change))]
    checked = json.loads(trainguard(root, "check", "--format", "json", *recipe, status=0))
    assert fixes(checked) == {} and "reward-function-fails" in checked["checked"]
    logged = trainguard(root, "run", *recipe, status=0)
    report = kit.saved_report(tmp_path)
    assert (report["verdict"], fixes(report)) == ("pass", {}) and "reward-constant" in report["checked"]
    assert f"Reward: {reward}" in (kit.run_folder(tmp_path) / "report.html").read_text()
    means = [float(mean) for mean in re.findall(r"'reward': '?([\d.e-]+)", logged)]
    assert means[-1] > 1.2 * means[0] if reward == "brevity" else 0 < means[0] < 0.25
