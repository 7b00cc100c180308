"""`check` trains nothing, uploads nothing, and ends the script where training would begin."""

import json
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import trainguard
from tests import kit
from tests.distributed.launch import ROOT
from tests.preflight.test_script import LOAD, check
from tests.sandbox.systems import state
from trainguard.engine.bad_input import BadInput

FORK = "(p := multiprocessing.get_context('fork').Process(%s)).start(); p.join()"
LOOP = """
import torch
net = torch.nn.Linear(2, 2)
for step in range(3):
    net(torch.ones(2)).sum().backward()
    %s
print("TRAINED", flush=True)
"""
WITH_OPTIMIZER = LOOP % "torch.optim.SGD(net.parameters(), 0.1).step(); print('TRAINED', flush=True)"
BY_HAND = LOOP % "net.weight.data -= net.weight.grad"
WITH_GRAD = BY_HAND.replace(
    "net(torch.ones(2)).sum().backward()", "(net.weight.grad,) = torch.autograd.grad(net.weight.sum(), net.weight)"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.model(architectures=["LlamaForCausalLM"]).save_pretrained("model")
    Path("runs/out").mkdir(parents=True)
    Path("runs/out/log.txt").write_text("one")


@pytest.mark.parametrize("start", ["trainer.train()", "(t := Thread(target=trainer.train)).start(); t.join()"])
def test_no_code_of_the_script_runs_after_training_would_begin(capfd, start):
    report = check(f"""
        import atexit, signal
        from threading import Thread
        {LOAD}
        trainer = build(model)
        class Saver:
            def __del__(self):
                print("LATER")
        saver = Saver()
        atexit.register(print, "LATER")
        signal.signal(signal.SIGTERM, lambda *_: print("LATER"))
        print("EARLIER")
        try:
            {start}
        except:
            print("LATER")
        finally:
            print("LATER")
    """)
    printed = capfd.readouterr().err
    assert report.verdict == "pass" and "EARLIER" in printed and "LATER" not in printed


@pytest.mark.parametrize(
    ("end", "how"), [("os._exit(3)", "with status 3"), ("os.kill(os.getpid(), 9)", "by SIGKILL, probably for lack")]
)
def test_a_script_that_ends_its_process_is_not_passed(end, how):
    with pytest.raises(BadInput, match=f"the process that ran the script ended {how}"):
        check(f"import os\n{end}", head="")


def test_a_collator_that_writes_under_check_of_a_trainer():
    def collate(rows):
        Path("runs/out/log.txt").write_text("batch")
        Path("runs/batches.txt").write_text("batch")
        return kit.collate(rows)

    trainer = kit.trainer("runs/out", collator=collate)
    before = state("runs")
    assert trainguard.check(trainer).verdict == "pass"
    assert state("runs") == before


def test_a_checked_script_may_check_its_own_trainer():
    script = "import trainguard\ntrainer = build(model)\nassert trainguard.check(trainer).verdict == 'pass'\n"
    assert check(f"{LOAD}{script}trainer.train()").verdict == "pass"


@pytest.mark.parametrize("loop", [WITH_OPTIMIZER, BY_HAND, WITH_GRAD], ids=["optimizer", "by hand", "grad"])
def test_a_loop_without_a_trainer_is_stopped(capfd, loop):
    with pytest.raises(BadInput, match=r"train.py:\d: .*trains without a Trainer.*LoopGuard"):
        check(loop, head="", load_weights=True)
    assert "TRAINED" not in capfd.readouterr().err
    exec(loop)  # Nothing of the check is left in this process.
    assert "TRAINED" in capfd.readouterr().out


def test_one_backward_pass_before_training_is_no_loop():
    trial = "model(**kit.collate(kit.rows(2))).loss.backward()\n"
    assert check(LOAD + trial + "build(model).train()", load_weights=True).verdict == "pass"


TRAINER = "from tests import kit\nkit.trainer('runs/out').train()\nprint('TRAINED', flush=True)"


@pytest.mark.parametrize(
    ("start", "job"),
    [
        ("subprocess.run([sys.executable, 'job.py'], check=True)", TRAINER),
        ("subprocess.run([sys.executable, 'job.py'], env={'PYTHONPATH': 'lib'})", BY_HAND),
        ("os.system(f'{sys.executable} -m torch.distributed.run --standalone job.py')", WITH_OPTIMIZER),
        (FORK % "target=runpy.run_path, args=['job.py']", TRAINER),
    ],
    ids=["child", "own environment", "launcher", "fork"],
)
def test_training_in_another_process_is_stopped(monkeypatch, capfd, start, job):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("job.py").write_text(job)
    with pytest.raises(BadInput, match="trains in another process"):
        check(f"import multiprocessing, os, runpy, subprocess, sys\n{start}\nprint('LATER')", head="")
    assert not {"TRAINED", "LATER"} & set(capfd.readouterr().err.split())


@pytest.mark.parametrize(
    "start",
    [
        "os.execv(sys.executable, [sys.executable, 'job.py'])",
        "subprocess.run([sys.executable, '-I', 'job.py'])",
        "os.system(f'PYTHONPATH=. {sys.executable} job.py')",
    ],
)
def test_a_process_that_could_not_be_kept_from_training_is_not_started(capfd, start):
    Path("job.py").write_text("print('TRAINED')")
    with pytest.raises(BadInput, match=r"train.py:2: the script was stopped, as it .*job\.py"):
        check(f"import os, subprocess, sys\n{start}", head="")
    assert "TRAINED" not in capfd.readouterr().err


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


@pytest.fixture
def server(monkeypatch):
    """Its address, and the method of each request that has reached it. It is the hub too."""
    methods = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({}).encode())

        do_POST = do_PUT = do_DELETE = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        yield address, methods
        running.shutdown()


def test_a_script_that_publishes_before_it_trains_goes_on_and_sends_nothing(server):
    address, methods = server
    report = check(
        f"""
        import datasets, huggingface_hub as hub, urllib.request
        {LOAD}
        urllib.request.urlopen("{address}").read()
        assert hub.create_repo("a/b").repo_id == hub.HfApi().create_repo("a/b").repo_id == "a/b"
        hub.upload_folder(repo_id="a/b", folder_path="runs")
        hub.HfApi().upload_file(path_or_fileobj=b"text", path_in_repo="rows.txt", repo_id="a/b")
        for part in (model, model.config, kit.tokenizer(), datasets.Dataset.from_list(kit.rows())):
            part.push_to_hub("a/b")
        build(model).train()
        """,
        load_weights=True,
    )
    assert (report.verdict, methods) == ("pass", ["GET"])


@pytest.mark.parametrize(
    "send",
    [
        "urllib.request.urlopen(ADDRESS, b'rows')",
        "huggingface_hub.get_session().put(ADDRESS)",
        "subprocess.run([sys.executable, '-c', f'import urllib.request as u; u.urlopen({ADDRESS!r}, bytes(1))'])",
    ],
)
def test_any_other_request_that_sends_is_refused(server, capfd, send):
    address, methods = server
    with pytest.raises(BadInput, match=r"train.py:3: ") as raised:
        check(f"import huggingface_hub, subprocess, sys, urllib.request\nADDRESS = {address!r}\n{send}; 1 / 0", head="")
    assert "as a check uploads nothing" in f"{raised.value} {capfd.readouterr().err}"
    assert methods == []


@pytest.mark.parametrize(("program", "reads", "sends"), [("git", "status", "push"), ("curl", "-L a", "-T f a")])
def test_a_program_that_would_upload_is_not_run(monkeypatch, capfd, program, reads, sends):
    Path("bin").mkdir()
    Path("bin", program).write_text('#!/bin/sh\necho "RAN $*"')
    Path("bin", program).chmod(0o755)
    Path("publish.sh").write_text(f"{program} {reads}\n{program} {sends}\n")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    with pytest.raises(BadInput, match=f"train.py:2: .*runs `{program} {sends}`, which could upload"):
        check("import os\nos.system('sh publish.sh')", head="")
    assert [line for line in capfd.readouterr().err.splitlines() if "RAN" in line] == [f"RAN {reads}"]
