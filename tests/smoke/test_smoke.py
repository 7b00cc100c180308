"""Each command and the Python interface, once. It needs no make, compiler or hub, and is valid on every system.

    python -m pytest --noconftest -o addopts= tests/smoke

On Linux and macOS it also runs under a simulated Windows.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
ASSETS = HERE.parents[1] / "examples/assets"
SYSTEMS = [pytest.param("this system", marks=pytest.mark.slow), *["simulated Windows"] * (os.name == "posix")]
TRAINING = {"output_dir": "out", "use_cpu": True, "bf16": False, "max_steps": 2, "report_to": "none"}
CONFIG = {"model_name_or_path": "model", "train_file": "données/text.txt", "block_size": 16, **TRAINING}


class Project:
    def __init__(self, top, system):
        self.top, self.folder, self.temporary = top, top / "my project", top / "tmp"
        shutil.copytree(HERE / "project", self.folder, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(ASSETS / "tiny-causal", self.folder / "model")
        self.write("données/text.txt", "灯台 " + (ASSETS / "lighthouse.txt").read_text("utf-8"))
        self.write("out/model.safetensors", "trained weights")
        self.write("config.json", json.dumps(CONFIG))
        self.temporary.mkdir()
        self.environment = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.temporary))
        self.environment |= {"HF_HOME": str(top / "hf"), "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "cp1252"}
        if system == "simulated Windows":
            self.environment["PYTHONPATH"] = str(HERE / "simulated_windows")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text, "utf-8")

    def state(self):
        paths = self.folder.rglob("*")
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) if path.is_file() else None for path in paths}

    def start(self, *arguments):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "env": self.environment, "encoding": "cp1252", "errors": "replace"}
        return subprocess.Popen([sys.executable, *arguments], **streams, **options)

    def python(self, *arguments, status=0):
        process = self.start(*arguments)
        out, err = process.communicate(timeout=900)
        assert process.returncode == status and "Traceback" not in err, out[-3000:] + err[-3000:]
        return out, err

    def trainguard(self, *arguments, status=0):
        return self.python("-m", "trainguard", *arguments, status=status)

    def check(self, *arguments, status=0):
        before = self.state()
        report = json.loads(self.trainguard("check", "--format", "json", *arguments, status=status)[0])
        assert self.state() == before and not list(self.temporary.glob("trainguard-*"))
        assert "token-id-out-of-range" in report["checked"]
        return report

    def assert_run_has_passed(self):
        (file,) = self.folder.glob(".trainguard/*/report.json")
        report = json.loads(file.read_bytes())
        assert report["verdict"] == "pass" and "token-id-out-of-range" in report["checked"], report
        return report


@pytest.fixture(params=SYSTEMS)
def project(request):
    """The path of a worker's socket must be short, and pytest's own folders on macOS are not."""
    with tempfile.TemporaryDirectory(dir="/tmp" if os.name == "posix" else None, ignore_cleanup_errors=True) as top:
        yield Project(Path(top).resolve(), request.param)


def test_the_rules_are_listed(project):
    assert "token-id-out-of-range" in project.trainguard("rules")[0]


def test_a_command_is_run_and_gives_its_status(project):
    _, printed = project.trainguard("run", sys.executable, "-c", "raise SystemExit(7)", status=7)
    assert "trainguard guarded nothing" in printed


def test_a_script_sees_its_own_changes_and_nobody_else_does(project):
    for top in ("real", "checked"):
        for number in range(4):
            for name in ("f", "a/f", "a/a/f", "b/f", "a/b"):
                project.write(f"{top}/{number}/{name}", name)
    project.folder.joinpath("checked").rename(project.top / "checked")  # Files in the project are copied at once.
    expected = project.python("files.py", "real", "0")[0]
    before = sorted((path, path.stat().st_mtime_ns) for path in project.top.glob("checked/**/*"))
    assert project.python("files.py", "../checked", "0", "view")[0].splitlines() == expected.splitlines()
    assert before == sorted((path, path.stat().st_mtime_ns) for path in project.top.glob("checked/**/*"))


def test_a_view_that_is_killed_leaves_nothing(project):
    project.write("waits.py", "import os, time\ndef job(_): print(os.getpid(), flush=True); time.sleep(600)")
    code = "import os, waits; from trainguard.sandbox import supervisor; print(os.getpid(), flush=True)"
    with project.start("-c", f"{code}; supervisor.run(waits.job, None)") as process:
        command, worker = (psutil.Process(int(process.stdout.readline())) for _ in range(2))
        assert list(project.temporary.iterdir())
        command.kill()
        deadline = time.monotonic() + 60
        while list(project.temporary.iterdir()) or (worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_script_is_checked(project):
    finding = project.check("train.py", "bad", status=1)["findings"][0]
    assert (finding["rule"], finding["severity"], finding["rows"]) == ("token-id-out-of-range", "error", [11])


def test_the_python_interface(project):
    assert "all parts have run" in project.python("api.py", "cpu")[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
@pytest.mark.parametrize("project", ["this system"], indirect=True)
def test_the_python_interface_on_mps(project):
    if subprocess.run([sys.executable, "-c", "import torch; torch.ones(2, device='mps').sum().item()"]).returncode:
        pytest.skip("this machine has no usable MPS device")
    assert "all parts have run" in project.python("api.py")[0]


@pytest.mark.slow
def test_a_healthy_script_with_a_worker_is_checked_run_and_verified(project):
    assert project.check("train.py", "workers")["verdict"] == "pass"
    project.trainguard("run", "train.py", "workers")
    project.assert_run_has_passed()
    assert json.loads(project.trainguard("verify", "--format", "json", "out")[0])["verdict"] == "pass"


@pytest.mark.slow
def test_a_config_is_checked_shown_and_run(project):
    assert project.check("config.json")["verdict"] == "pass"
    assert "row" in project.trainguard("show", "config.json")[0]
    shutil.rmtree(project.folder / "out")
    project.trainguard("run", "config.json")
    project.assert_run_has_passed()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
def test_a_trl_recipe_is_checked(project):
    data = [{"path": "text", "data_files": "données/text.txt"}]
    recipe = {"model_name_or_path": "model", "datasets": data, "max_length": 32, "use_peft": True, **TRAINING}
    project.write("sft.json", json.dumps(recipe))
    assert project.check("--dialect", "trl-sft", "sft.json")["verdict"] == "pass"


@pytest.mark.slow
def test_two_ranks(project):
    project.trainguard("run", "ranks.py")
    assert "replicas-diverged" in project.assert_run_has_passed()["checked"]
