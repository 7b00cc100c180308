"""`trainguard run`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import kit
from tests.distributed.launch import ROOT, launch

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TRAINS = """
import sys
assert "transformers" not in sys.modules
from tests import kit
data = kit.rows()
data[11]["input_ids"][0] = 999
kit.trainer(sys.argv[1], data=data).train()
"""


def run(folder, code, *arguments):
    (folder / "job.py").write_text(code)
    command = [sys.executable, "-m", "trainguard", "run", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_arguments_output_and_exit_status_pass_through(tmp_path, target):
    code = "import atexit, sys; atexit.register(print, 'bye'); print(__name__, sys.argv[1:]); sys.exit(7)"
    result = run(tmp_path, code, "--ignore", "run", *target, "--help", "-m", "--", "--ignore")
    assert (result.returncode, result.stdout) == (7, "__main__ ['--help', '-m', '--', '--ignore']\nbye\n")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_signals_end_it_as_they_would(tmp_path, name):
    handler = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    result = run(tmp_path, f"import signal; {handler}; signal.raise_signal(signal.{name})", "job.py")
    assert result.returncode == -getattr(signal, name)


def test_a_script_without_a_trainer_is_told_that_nothing_was_guarded(tmp_path):
    result = run(tmp_path, "print('trained')", "job.py")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "guarded nothing" in result.stderr


def test_a_missing_script(tmp_path):
    result = run(tmp_path, "", "absent.py")
    assert result.returncode == 2
    assert "does not exist" in result.stderr


def test_an_unedited_script_is_guarded_alone(tmp_path):
    result = run(tmp_path, f"import sys; sys.path.append({str(ROOT)!r}){TRAINS}", "job.py", "out")
    assert result.returncode == 1
    assert "train row 11" in result.stderr
    assert kit.saved_report(tmp_path / "out")["verdict"] == "fail"


@pytest.mark.slow
def test_an_unedited_script_is_guarded_under_a_launcher(tmp_path):
    (tmp_path / "job.py").write_text(TRAINS)
    result = launch("-m", "trainguard", "run", tmp_path / "job.py", tmp_path)
    assert result.returncode != 0
    assert result.stdout.count("error[token-id-out-of-range]") == 1, result.stdout


LOOP = """
import sys, torch, accelerate
from tests import kit
accelerator, net, rows = accelerate.Accelerator(cpu=True), kit.model(), kit.rows(32)
rows[27]["input_ids"][0] = int(sys.argv[1])
loader = torch.utils.data.DataLoader(rows, 4, collate_fn=kit.collate)
net, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
for epoch in range(2):
    for batch in loader:
        accelerator.backward(net(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
"""


@pytest.mark.parametrize(("token", "said"), [(7, "trainguard pass: "), (999, "error[token-id-out-of-range]")])
@pytest.mark.slow
def test_an_unedited_loop_is_guarded_under_a_launcher(tmp_path, token, said):
    (tmp_path / "job.py").write_text(LOOP)
    result = launch("-m", "trainguard", "run", tmp_path / "job.py", token)
    assert (result.returncode == 0, result.stdout.count(said)) == (token == 7, 1), result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "verdict"), [("", "pass"), ("import os; os.kill(os.getpid(), 9)", "incomplete"), ("1 / 0", "incomplete")]
)
def test_a_loop_passes_only_once_its_program_has_ended(tmp_path, ending, verdict):
    result = run(tmp_path, f"import sys; sys.path.append({str(ROOT)!r}){LOOP}{ending}", "job.py", "7")
    (path,) = tmp_path.glob(".trainguard/*/report.json")
    report = json.loads(path.read_text())
    assert (report["verdict"], report["coverage"]["batches"]) == (verdict, 16), result.stderr


def run_command(folder, *words, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-m", "trainguard", "run", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def test_a_commands_arguments_output_and_status_pass_through(tmp_path):
    result = run_command(tmp_path, "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "--help", "a b", "--", "-m", "$HOME")
    assert (result.returncode, result.stdout) == (7, "--help|a b|--|-m|$HOME|")
    assert "guarded nothing: the command started no Python" in result.stderr


def test_a_python_of_the_command_starts_as_it_would(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, {'numpy', 'torch'} & set(sys.modules))"
    result = run_command(tmp_path, "python", "-c", code, PYTHONPATH=str(tmp_path))
    plain = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.stdout == plain.decode() and result.stdout.startswith("mine")
    assert "guarded nothing: on this machine, the program neither built a Trainer" in result.stderr


def test_a_signal_reaches_the_command_once_and_its_death_shows(tmp_path):
    handler = "lambda *_: (print('saving', flush=True), os.kill(os.getpid(), signal.SIGKILL))"
    code = f"import os, signal, time; signal.signal(signal.SIGTERM, {handler}); print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "trainguard", "run", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        running.stdout.readline()
        running.terminate()
        assert (running.stdout.read(), running.wait(60)) == ("saving\n", -signal.SIGKILL)


COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(signal.SIGTERM, lambda *_: (got.append(1), print("got", flush=True)))
print("ready", flush=True)
sys.stdin.read()
time.sleep(0.5)
print(len(got))
"""


def descendants(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize("receiver", ["group", pytest.param("each process", marks=ON_LINUX), "trainguard"])
def test_two_signals_arrive_as_two(receiver):
    command = [sys.executable, "-m", "trainguard", "run", sys.executable, "-c", COUNTS_SIGNALS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, start_new_session=True) as running:
        assert running.stdout.readline() == "ready\n"
        if receiver == "trainguard":
            running.terminate()
            assert running.stdout.readline() == "got\n"
        else:
            running.send_signal(signal.SIGSTOP)  # Or its copy of the signal could merge with the program's own.
            for pid in [-running.pid] if receiver == "group" else [running.pid, *descendants(running.pid)]:
                os.kill(pid, signal.SIGTERM)
            assert running.stdout.readline() == "got\n"
            running.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        running.terminate()
        assert running.communicate(timeout=60)[0] == "got\n2\n"


SAVES_LATE = """
import atexit, pickle, sys, threading
class Net: ...
def save(when):
    threading.main_thread().join() if when == "thread" else None
    print(when, type(pickle.loads(pickle.dumps(Net()))).__name__, sys.argv[1:], sys.path[0])
atexit.register(save, "exit")
threading.Thread(target=save, args=["thread"]).start()
print(sys.flags.optimize, sorted({"rich", "typer", "yaml", "numpy"} & set(sys.modules)))
"""


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_a_script_finds_python_as_it_would_until_its_very_end(tmp_path, target):
    (tmp_path / "job.py").write_text(SAVES_LATE)
    plain, guarded = (
        subprocess.check_output([sys.executable, "-B", "-O", *way, *target, "a"], cwd=tmp_path, text=True, timeout=60)
        for way in ([], ["-m", "trainguard", "run"])
    )
    assert guarded == plain and plain.startswith("1 []\nthread Net ['a']") and "exit Net" in plain


def test_no_temporary_file_is_left(tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit(3)")
    (scratch := tmp_path / "tmp").mkdir()
    for words in (["job.py"], ["python", "job.py"]):
        assert run_command(tmp_path, *words, TMPDIR=str(scratch)).returncode == 3
        assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["no-such-program", "train"], "not on the PATH"),
        (["job.sh"], "not a Python script"),
        (["absent.yaml"], "cannot read the config"),
        (["axolotl.yaml"], "Axolotl, which is not installed"),
    ],
)
def test_what_cannot_be_run_is_named(tmp_path, words, said):
    (tmp_path / "job.sh").write_text("echo trained")
    (tmp_path / "axolotl.yaml").write_text("base_model: a")
    result = run_command(tmp_path, *words)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and said in result.stderr


@pytest.mark.slow
def test_a_launchers_ranks_are_guarded_with_the_settings(tmp_path):
    (tmp_path / "job.py").write_text(LOOP)
    launcher = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "job.py", "7"]
    result = run_command(tmp_path, "--ignore", "labels", *launcher, GLOO_SOCKET_IFNAME="lo")
    assert (result.returncode, result.stderr.count("trainguard pass: ")) == (0, 1), result.stderr
    assert "guarded nothing" not in result.stderr


def test_a_trainer_behind_a_script_and_a_shell_is_guarded_with_the_settings(tmp_path):
    (tmp_path / "job.py").write_text(TRAINS)
    (tmp_path / "outer.py").write_text("import os; os.system('python job.py out')")
    result = run_command(tmp_path, "--ignore", "double-bos", "outer.py")
    assert "train row 11" in result.stderr and "guarded nothing" not in result.stderr
    assert "it is ignored" in (kit.run_folder(tmp_path / "out") / "report.json").read_text()


def test_a_python_in_which_the_guard_cannot_start_trains_unguarded(tmp_path):
    stand_in = "class Trainer:\n    def __init__(self): print('built')\n"
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("__version__ = '4.30.2'")
    (tmp_path / "transformers/trainer.py").write_text(stand_in)
    code = "from transformers.trainer import Trainer; Trainer()"
    result = run_command(tmp_path, "python", "-c", code, TRAINGUARD_RERAISE="0")
    assert (result.returncode, result.stdout) == (0, "built\n")
    assert "guarded nothing" in result.stderr and "4.30.2 is older" in result.stderr


def test_a_config_is_trained(tmp_path):
    options = ["--set", f"output_dir={tmp_path}", "--set", "max_steps=2"]
    result = run_command(Path.cwd(), "configs/tiny-causal.yaml", *options)
    assert result.returncode == 0 and "trainguard pass: " in result.stderr, result.stderr
    assert (tmp_path / "model.safetensors").is_file() and "guarded nothing" not in result.stderr


@pytest.mark.parametrize(
    ("command", "option", "code"),
    [
        ("check", "--verbose", "import argparse; argparse.ArgumentParser().parse_args()"),
        ("check", "--gpu-memory=24", "raise ValueError('unused arguments')"),
        ("run", "--on-error", "import argparse; argparse.ArgumentParser().parse_args()"),
        ("run", "--ignore=labels", "raise ValueError('unused arguments')"),
        ("run", "--lr", "import argparse; argparse.ArgumentParser().parse_args()"),
    ],
)
def test_an_option_of_trainguard_after_the_script_is_named(tmp_path, command, option, code):
    (tmp_path / "job.py").write_text(code)
    words = [sys.executable, "-m", "trainguard", command, "job.py", option]
    said = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300).stderr
    hint = f"{option.partition('=')[0]} was passed to job.py; trainguard's own options go before job.py"
    assert (hint in said) == (option != "--lr"), said
