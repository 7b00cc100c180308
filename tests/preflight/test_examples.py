import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples import demo, train
from tests import kit
from trainguard import cli


@pytest.mark.parametrize("recipe", ["tiny-causal", "tiny-masked", pytest.param("distilgpt2", marks=pytest.mark.hub)])
def test_a_recipe_checks_and_trains_without_a_finding(recipe, tmp_path, capsys):
    arguments = [f"configs/{recipe}.yaml", "--set", f"output_dir={tmp_path}", "--set", "max_steps=2"]
    assert cli.run(["check", "--format", "json", *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["findings"] == []
    assert list(tmp_path.iterdir()) == []
    assert train.main(arguments) == 0
    assert (kit.saved_report(tmp_path)["verdict"], kit.saved_report(tmp_path)["findings"]) == ("pass", [])
    assert (tmp_path / "model.safetensors").is_file()


def test_training_stops_where_the_check_fails(tmp_path, capsys):
    arguments = ["--set", f"output_dir={tmp_path}", "--set", "block_size=200", "--set", "do_eval=false"]
    assert train.main(["configs/tiny-causal.yaml", *arguments]) == 1
    assert "position-out-of-range" in capsys.readouterr().err


def test_training_warns_of_unknown_and_repeated_keys(tmp_path, capsys):
    config = tmp_path / "c.yaml"
    config.write_text("max_steps: 1\nlerning_rate: 1\n" + Path("configs/tiny-causal.yaml").read_text())
    assert train.main([str(config), "--set", f"output_dir={tmp_path}", "--set", "max_steps=1"]) == 0
    err = capsys.readouterr().err
    assert "c.yaml:1: Duplicate key 'max_steps'" in err
    assert "c.yaml:2: Unknown key 'lerning_rate'. Did you mean 'learning_rate'?" in err
    assert {each["severity"] for each in kit.saved_report(tmp_path)["findings"]} == {"warning"}


@pytest.mark.parametrize("override", ["block_size=0", "train_file=absent.txt", "model_name_or_path=./absent"])
def test_training_refuses_a_bad_config_without_importing_torch(override):
    script = ["examples/train.py", "configs/tiny-causal.yaml", "--set", override]
    done = subprocess.run([sys.executable, "-X", "importtime", *script], capture_output=True, text=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2
    assert "yaml" in imported and "torch" not in imported


def test_the_demo_shows_what_it_claims(tmp_path, capsys):
    demo.tour(str(tmp_path))
    out = capsys.readouterr().out
    assert "Without the guard: IndexError" in out
    assert "error[token-id-out-of-range]" in out and f"train row {demo.BAD_ROW}" in out


@pytest.mark.slow
def test_the_cpu_launch_config_starts_two_ranks(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = (
        f"-m accelerate.commands.launch --config_file configs/accelerate/cpu-2-ranks.yaml --main_process_port {port}"
    )
    script = "examples/train.py configs/tiny-causal.yaml --set max_steps=2"
    done = subprocess.run(
        [sys.executable, *launch.split(), *script.split(), "--set", f"output_dir={tmp_path}"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "world size 2" in done.stdout
    assert kit.saved_report(tmp_path)["verdict"] == "pass"
