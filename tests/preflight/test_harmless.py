"""`check` never trains, and leaves the run's output folder as it was."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import trainguard
from tests import kit
from tests.distributed.launch import ROOT
from tests.preflight.test_script import LOAD, check
from trainguard.preflight.errors import BadInput
from trainguard.preflight.harmless import journal

OLD = {
    "adapter_config.json": b"{}",
    "config.json": b"{}",
    "tokenizer.json": b"old",
    "model.safetensors": b"weights",
    "extra.pt": b"state",
    "log.txt": b"one\n",
    "checkpoint-5/optimizer.pt": b"moments",
    "../backup/log.txt": b"zero",
}
LOOP = """
import torch
net = torch.nn.Linear(2, 2)
for step in range(3):
    net(torch.ones(2)).sum().backward()
    %s
open("trained", "w")
"""
WITH_OPTIMIZER = LOOP % "torch.optim.SGD(net.parameters(), 0.1).step(); open('trained', 'w')"
BY_HAND = LOOP % "net.weight.data -= net.weight.grad"
WITH_GRAD = BY_HAND.replace(
    "net(torch.ones(2)).sum().backward()", "(net.weight.grad,) = torch.autograd.grad(net.weight.sum(), net.weight)"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.model(architectures=["LlamaForCausalLM"]).save_pretrained("model")
    for name, content in OLD.items():
        Path("runs/out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("runs/out", name).write_bytes(content)
        os.utime(Path("runs/out", name), (1000, 1000))


def state(top="runs"):
    return {str(p): p.is_file() and (p.read_bytes(), p.stat().st_mtime, p.stat().st_mode) for p in Path(top).rglob("*")}


FORK = "(p := multiprocessing.get_context('fork').Process(%s)).start(); p.join()"
WRITES = {
    "overwrites": "open('runs/out/adapter_config.json', 'w').write('new')",
    "appends": "open('runs/out/log.txt', 'a').write('two')",
    "adds": "os.makedirs('runs/out/a/b'); open('runs/out/a/b/new', 'w')",
    "reads back": "Path('runs/out/log.txt').write_text('new'); assert Path('runs/out/log.txt').read_text() == 'new'",
    "saves a tokenizer": "kit.tokenizer().save_pretrained('runs/out')",
    "saves a model": "kit.model().save_pretrained('runs/out')",
    "saves with torch": "torch.save(torch.ones(1), 'runs/out/extra.pt')",
    "removes a file": "os.remove('runs/out/log.txt'); assert not os.path.exists('runs/out/log.txt')",
    "starts afresh": "shutil.rmtree('runs/out'); os.mkdir('runs/out'); open('runs/out/log.txt', 'w')",
    "removes the parent": "shutil.rmtree('runs')",
    "empties a folder": "os.remove('runs/out/checkpoint-5/optimizer.pt'); os.rmdir('runs/out/checkpoint-5')",
    "moves it away": "os.rename('runs/out', 'runs/old'); os.mkdir('runs/out'); open('runs/out/log.txt', 'w')",
    "replaces a file": "Path('draft').write_text('new'); os.replace('draft', 'runs/out/config.json')",
    "leaves a file open": "sys.log = open('runs/out/log.txt', 'a'); sys.log.write('two')",
    "cleans up at exit": "import atexit; atexit.register(shutil.rmtree, 'runs/out/checkpoint-5')",
    "empties it": "[os.remove(p) for p in Path('runs/out').glob('*.*')]; assert len(os.listdir('runs/out')) == 1",
    "rotates it": "shutil.rmtree('runs/backup'); os.rename('runs/out', 'runs/backup')",
    "changes a mode": "os.chmod('runs/out/log.txt', 0o400)",
    "writes a table": "import pandas; pandas.DataFrame({'a': [1]}).to_parquet('runs/out/extra.pt')",
    "opens a database": "import sqlite3; sqlite3.connect('runs/out/runs.db').execute('create table t (a)')",
    "writes in a fork": FORK % "target=open, args=('runs/out/log.txt', 'w')",
    "writes in a child": "subprocess.run([sys.executable, '-c', 'open(\"runs/out/log.txt\", \"w\")'], check=True)",
}


@pytest.mark.parametrize("early", [True, False], ids=["before the arguments", "after the trainer"])
@pytest.mark.parametrize("write", WRITES)
def test_the_output_folder_stays_as_it_was(write, early):
    before, lines = state(), ["trainer = build(model)", WRITES[write]]
    imports = "import multiprocessing, os, shutil, subprocess\nfrom pathlib import Path\n"
    report = check(imports + LOAD + "\n".join([*lines[:: -1 if early else 1], "trainer.train()"]), load_weights=True)
    assert report.verdict == "pass"
    vars(sys).pop("log", None)
    assert state() == before
    assert sorted(os.listdir()) == ["model", "runs", "train.py"]  # noqa: PTH208


def test_it_stays_as_it_was_when_the_script_dies_before_it_names_it():
    before = state()
    with pytest.raises(BadInput, match="ZeroDivisionError"):
        check("open('runs/out/adapter_config.json', 'w')\n1 / 0", head="")
    assert state() == before


def test_large_files_are_copied_only_if_they_may_be_output(monkeypatch):
    monkeypatch.setattr(journal, "_ALWAYS_KEPT_BYTES", 0)
    monkeypatch.setenv("HF_HOME", "runs")  # The folders beside a cache are no cache.
    copied, copy = [], shutil.copy2
    monkeypatch.setattr(shutil, "copy2", lambda source, target: copied.append(source.name) or copy(source, target))
    Path("rows.bin").write_text("data")
    before, opens = state(), "open('rows.bin', 'r+'); open('runs/out/extra.pt', 'w')\n"
    check(f"{opens}{LOAD}trainer = build(model)\n{opens}open('runs/out/log.txt', 'a').write('two')\ntrainer.train()")
    assert state() == before
    assert copied[:2] == ["extra.pt", "log.txt"] and "rows.bin" not in copied


def test_what_the_script_does_elsewhere_happens():
    Path("cache").mkdir()
    Path("cache/old").touch()
    Path("notes").write_text("old")
    check(LOAD + "import shutil; shutil.rmtree('cache'); open('notes', 'w').write('new')\nbuild(model).train()")
    assert sorted(path.name for path in Path().iterdir()) == ["model", "notes", "runs", "train.py"]
    assert Path("notes").read_text() == "new"


def test_what_a_real_run_writes_there_meanwhile_stays():
    Path("other.py").write_text("open('runs/out/log.txt', 'a').write('two')")
    # No audit event tells of this way to start a program, and it gets no environment.
    other = "os.waitpid(os.posix_spawn(sys.executable, [sys.executable, 'other.py'], {}), 0)"
    check(f"import os\n{LOAD}trainer = build(model)\n{other}\ntrainer.train()")
    assert Path("runs/out/log.txt").read_text() == "one\ntwo"


@pytest.mark.parametrize(
    "lines",
    [
        "trainer = build(model)\nos.system('echo new > runs/out/log.txt')",
        "trainer = build(model)\nsubprocess.run('rm -rf checkpoint-*', shell=True, cwd='runs/out')",
        "trainer = build(model)\nsubprocess.run(['rm', '-r', 'runs'])",
        "os.system('rm -rf runs/out')\ntrainer = build(model)",
    ],
)
def test_a_shell_command_on_the_output_folder_is_not_run(lines):
    before = state()
    with pytest.raises(BadInput, match=r"train.py:\d+: .*could change the output folder"):
        check(f"import os, subprocess\n{LOAD}{lines}\ntrainer.train()")
    assert state() == before


def test_harmless_shell_commands_are_run():
    commands = "os.system('mkdir -p runs/out && du -s runs/out; cp train.py copy; rm -f copy absent') == 0"
    assert check(f"import os\n{LOAD}trainer = build(model)\nassert {commands}\ntrainer.train()").verdict == "pass"


def test_a_check_that_is_terminated_puts_the_folder_back():
    before = state()
    with pytest.raises(KeyboardInterrupt):
        check("import shutil, signal\nshutil.rmtree('runs')\nsignal.raise_signal(signal.SIGTERM)", head="")
    assert state() == before


def test_a_collator_that_writes_there_under_check_of_a_trainer():
    def collate(rows):
        Path("runs/out/log.txt").write_text("batch")
        return kit.collate(rows)

    before = state()
    assert trainguard.check(kit.trainer("runs/out", collator=collate)).verdict == "pass"
    assert state() == before


@pytest.mark.parametrize("loop", [WITH_OPTIMIZER, BY_HAND, WITH_GRAD], ids=["optimizer", "by hand", "grad"])
def test_a_loop_without_a_trainer_is_stopped(loop):
    with pytest.raises(BadInput, match=r"train.py:\d: .*trains without a Trainer.*LoopGuard"):
        check(loop, head="", load_weights=True)
    assert not Path("trained").exists()
    exec(loop)  # Nothing of the check is left in this process.
    assert Path("trained").exists()


def test_one_backward_pass_before_training_is_no_loop():
    trial = "model(**kit.collate(kit.rows(2))).loss.backward()\n"
    assert check(LOAD + trial + "build(model).train()", load_weights=True).verdict == "pass"


TRAINER = (
    "from tests import kit\nkit.trainer('runs/out', args={'save_strategy': 'steps'}).train()\nopen('trained', 'w')"
)


@pytest.mark.parametrize(
    ("start", "job"),
    [
        ("subprocess.run([sys.executable, 'job.py'], check=True)", TRAINER),
        ("subprocess.run([sys.executable, 'job.py'], env={'PYTHONPATH': 'lib'})", BY_HAND),
        ("os.system(f'{sys.executable} -m torch.distributed.run --standalone job.py')", WITH_OPTIMIZER),
        (
            FORK % "target=runpy.run_path, args=['job.py']",
            TRAINER,
        ),
    ],
    ids=["child", "own environment", "launcher", "fork"],
)
def test_training_in_another_process_is_stopped(monkeypatch, start, job):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("job.py").write_text(job)
    before, environment = state(), dict(os.environ)
    with pytest.raises(BadInput, match="trains in another process"):
        check(f"import multiprocessing, os, runpy, subprocess, sys\n{start}", head="")
    assert not Path("trained").exists()
    assert (state(), os.environ["PYTHONPATH"]) == (before, environment["PYTHONPATH"])


@pytest.mark.parametrize(
    "start",
    [
        "os.execv(sys.executable, [sys.executable, 'job.py'])",
        "subprocess.run([sys.executable, '-I', 'job.py'])",
        "os.system(f'PYTHONPATH=. {sys.executable} job.py')",
    ],
)
def test_a_process_that_could_not_be_kept_from_training_is_not_started(start):
    Path("job.py").write_text("open('trained', 'w')")
    with pytest.raises(BadInput, match=r"the script was stopped, as it .*job\.py"):
        check(f"import os, subprocess, sys\n{start}", head="")
    assert not Path("trained").exists()


def test_a_child_keeps_its_own_sitecustomize(monkeypatch):
    Path("lib").mkdir()
    Path("lib/sitecustomize.py").write_text("MARK = 'mine'")
    monkeypatch.setenv("PYTHONPATH", "lib")
    child = f"subprocess.check_output([{sys.executable!r}, '-c', 'import sitecustomize; print(sitecustomize.MARK)'])"
    script = textwrap.dedent(f"""
        import subprocess
        assert {child}.strip() == b"mine"
    """)
    assert check(script + LOAD + "build(model).train()").verdict == "pass"
