"""What real runs post to a real server."""

import copy
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.distributed.launch import ENVIRONMENT, ROOT, launch
from trainguard import Finding, LoopGuard, TrainGuardCallback, rule
from trainguard.core.catalogue import catalogue
from trainguard.isolation.dry_run import DryRun
from trainguard.render.alerts import finding_alert
from trainguard.runtime.alerts import run_alerts, sender, webhook

PRIVATE = "Jane Roe has measles"
BAD_ID = f"error[token-id-out-of-range]: {catalogue()['token-id-out-of-range'].summary.removesuffix('.')}"
PASSED = "pass: no findings; ended after 4 steps"
KILLED = "incomplete: the process ended before the run did, so it was killed or has crashed"


@rule("team/quotes")
def quotes(context):
    yield Finding(message=PRIVATE, fix=PRIVATE, location=PRIVATE, split=PRIVATE, evidence={PRIVATE: PRIVATE})


def raising(error):
    def action():
        raise error

    return kit.AfterFirstStep(action)


def test_a_healthy_run_is_unchanged_and_posts_only_its_verdict(tmp_path, chat):
    args = {"run_name": "first try", "dataloader_num_workers": 1}
    kit.assert_unchanged(lambda: kit.trainer(tmp_path, args=args), webhook=chat.address, ignore=[])
    assert chat.texts() == [f"trainguard {PASSED}\nRun `first try`; report in `{kit.run_folder(tmp_path)}`"]


def test_a_warning_is_posted_once_while_the_run_goes_on_and_without_its_text(tmp_path, chat):
    early, note = [], rule("team/note", severity="note")(lambda context: "a note")
    built = kit.trainer(tmp_path, callbacks=[kit.AfterFirstStep(lambda: early.append(chat.next()))])
    report = kit.train(built, webhook=chat.address, rules=[quotes, note])
    built.evaluate(kit.rows(4, seed=1))
    assert kit.only(report, "team/quotes").count > 1
    assert early[0].startswith("trainguard warning[team/quotes]: From a custom rule (step 1)\nRun ")
    assert PRIVATE not in early[0]
    assert chat.headlines() == ["passed with 1 warning and 1 note: ended after 4 steps"]


def test_a_stopped_run_with_the_address_in_the_environment(tmp_path, chat, monkeypatch):
    monkeypatch.setenv("TRAINGUARD_WEBHOOK", chat.address)
    step = kit.stopped(kit.trainer(tmp_path, data=kit.bad_rows())).step
    error, verdict = chat.headlines()
    assert error == f"{BAD_ID} (step {step}, train split)"
    assert verdict.startswith(f"fail: 1 error; stopped by trainguard after {step - 1} step")


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_crash_is_named_only_by_its_type(tmp_path, chat, kind):
    with pytest.raises(kind):
        kit.train(kit.trainer(tmp_path, callbacks=[raising(kind(PRIVATE))]), webhook=chat.address)
    assert chat.headlines() == [f"incomplete: no findings; interrupted by `{kind.__name__}` after 1 step"]


def test_a_crash_before_the_first_event(tmp_path, chat):
    class NoLoader(hf.Trainer):
        def get_train_dataloader(self):
            raise OSError(PRIVATE)

    with pytest.raises(OSError):
        kit.train(kit.trainer(tmp_path, cls=NoLoader), webhook=chat.address)
    assert chat.headlines() == ["incomplete: no findings; interrupted by `OSError` after 0 steps"]


def test_a_checkpoint_that_cannot_be_loaded(tmp_path, chat):
    (tmp_path / "checkpoint-1").mkdir()
    built = kit.trainer(tmp_path, callbacks=[TrainGuardCallback(webhook=chat.address)])
    with pytest.raises(ValueError):
        built.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert chat.headlines() == ["incomplete: no findings; interrupted by `ValueError` after 0 steps"]


def test_a_search_for_the_batch_size_has_one_verdict(tmp_path, chat):
    class Hungry(kit.PlainLM):
        def forward(self, input_ids, attention_mask=None, labels=None):
            if len(input_ids) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(input_ids, labels=labels)

    kit.train(kit.trainer(tmp_path, Hungry(), args={"auto_find_batch_size": True}), webhook=chat.address)
    assert chat.headlines() == [PASSED]


def test_an_evaluation_posts_its_findings_and_no_verdict(tmp_path, chat):
    built = kit.trainer(tmp_path, callbacks=[TrainGuardCallback(webhook=chat.address)])
    with pytest.raises(trainguard.TrainGuardError):
        built.evaluate(kit.bad_rows())
    assert chat.headlines() == [f"{BAD_ID} (eval split)"]


def test_a_flood_of_findings_is_cut_off(tmp_path, chat):
    flood = rule("team/flood")(lambda context: [Finding(location=str(i)) for i in range(30)])
    kit.train(kit.trainer(tmp_path), webhook=chat.address, rules=[flood])
    *warnings, verdict = chat.headlines()
    assert (len(warnings), verdict.partition(":")[0]) == (run_alerts.MAX_POSTS, "passed with 30 warnings")


def loop(chat, data, epochs=1, loss=lambda output, batch: output.loss):
    net = kit.model()
    optimizer = torch.optim.AdamW(net.parameters())
    guard = LoopGuard(None, net, optimizer, webhook=chat.address)
    try:
        for _ in range(epochs):
            for batch in guard.watch(torch.utils.data.DataLoader(data, 4, collate_fn=kit.collate)):
                loss(net(**batch), batch).backward()
                optimizer.step()
                optimizer.zero_grad()
    finally:
        guard.close()


def test_a_loop_has_one_verdict_for_all_its_epochs(chat):
    loop(chat, kit.rows(8), epochs=2)
    assert chat.headlines() == [PASSED]


def test_a_stopped_loop(chat):
    with pytest.raises(trainguard.TrainGuardError):
        loop(chat, kit.bad_rows())
    assert chat.headlines() == [f"{BAD_ID} (step 3, train split)", "fail: 1 error; stopped by trainguard after 2 steps"]


def test_the_diagnosis_of_a_loops_own_exception_is_posted(chat):
    def loss(output, batch):
        return torch.nn.functional.cross_entropy(output.logits[:, 0], batch["input_ids"][1:, 0])

    with pytest.raises(ValueError):
        loop(chat, kit.rows(), loss=loss)
    finding, verdict = chat.headlines()
    assert finding.startswith("error[")
    assert verdict == "fail: 1 error; interrupted by `ValueError` after 0 steps"


def test_a_check_a_collator_and_a_dry_run_post_nothing(tmp_path, chat, monkeypatch):
    monkeypatch.setenv("TRAINGUARD_WEBHOOK", chat.address)
    built = kit.trainer(tmp_path, data=kit.bad_rows(), callbacks=[TrainGuardCallback()])
    assert trainguard.check(built).verdict == "fail"
    with pytest.raises(trainguard.TrainGuardError):
        trainguard.GuardedCollator(kit.collate, model=built.model)(kit.bad_rows())

    def post(alerts):
        alerts.post(Finding("team/child"))
        alerts.wait()

    (alerts := run_alerts.RunAlerts(chat.address)).post(Finding("team/parent"))
    DryRun(confined=False).run(lambda: [post(alerts), post(run_alerts.RunAlerts(chat.address))])
    alerts.wait()
    assert chat.headlines() == ["warning[team/parent]: From a custom rule"]


def test_the_address_is_in_no_file_log_or_copy(tmp_path, chat, caplog):
    chat.answers = [404]
    tells = rule("team/tells")(lambda context: f"It is {chat.address}")
    callback = TrainGuardCallback(webhook=chat.address, rules=[tells], ignore=[], report_dir=tmp_path / "run")
    args = {"save_strategy": "steps", "save_steps": 4}
    kit.trainer(tmp_path / "out", callbacks=[callback], args=args).train()
    assert "could not post to the webhook: it answered with the status 404" in caplog.text
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"report.html", "training_args.bin", "examples.safetensors"} <= {path.name for path in files}
    guards = TrainGuardCallback(webhook=chat.address), trainguard.GuardedCollator(kit.collate, webhook=chat.address)
    texts = [caplog.text, repr(callback.report), repr(vars(callback)), *chat.texts()]
    everything = [*map(Path.read_bytes, files), *map(pickle.dumps, guards), *map(str.encode, texts)]
    assert [each for each in everything if chat.secret.encode() in each] == []


def test_a_copy_of_the_callback_takes_the_address_from_the_environment(tmp_path, chat, monkeypatch):
    monkeypatch.setenv("TRAINGUARD_WEBHOOK", chat.address)
    kit.trainer(tmp_path, callbacks=[copy.deepcopy(TrainGuardCallback())]).train()
    assert chat.headlines() == [PASSED]


def test_a_name_can_neither_mention_nor_link():
    name = "<!channel> @here `<http://a.invalid|b>`\n[c](d) e.invalid & qwen2.5"
    text = finding_alert(Finding("f.invalid/g", step=PRIVATE, ranks=(PRIVATE, 1)), name, Path("<@U1>"))
    assert text.replace("\N{ZERO WIDTH SPACE}", "~").splitlines() == [
        "trainguard warning[f.~invalid/g]: From a custom rule (rank 1)",
        "Run `&lt;!channel&gt; @~here '&lt;http:~//a.~invalid|b&gt;' [c]~(d) e.~invalid &amp; qwen2.5`; "
        "report in `&lt;@~U1&gt;`",
    ]


def test_a_run_ends_while_the_server_still_drips(tmp_path, chat, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "WAIT_SECONDS", 0.01)
    chat.answers = ["drip"]
    assert kit.train(kit.trainer(tmp_path), webhook=chat.address, rules=[quotes]).verdict == "pass"
    assert "stops waiting for the webhook" in caplog.text
    chat.released.set()
    assert ["team/quotes" in chat.next(), "passed" in chat.next()] == [True, True]


def test_a_post_that_drips_is_given_up_and_a_refused_one_is_repeated(chat, monkeypatch):
    monkeypatch.setattr(sender, "POST_SECONDS", 0.5)
    monkeypatch.setattr(sender, "RETRY_SECONDS", 0)
    chat.answers, texts, failures = ["drip"], queue.SimpleQueue(), []
    for text in ("a", ""):
        texts.put(text)
    sender._post_in_order(chat.address, texts, failures)
    assert (chat.next(), failures) == ("a", ["it did not answer within 0.5 s"])
    monkeypatch.setattr(sender, "POST_SECONDS", 60)
    chat.answers = [429]
    sender._post(chat.address, "b", failures)
    assert (chat.texts(), len(failures)) == (["b", "b"], 1)


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_is_followed(chat, status):
    chat.answers, failures = [status], []
    sender._post(chat.address, "a", failures)
    assert (chat.texts(), failures) == (["a"], [f"it answered with the status {status}"])


def test_a_closed_port_and_a_missing_python_cost_one_line_each(tmp_path, chat, monkeypatch, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        assert kit.train(kit.trainer(tmp_path), webhook=address).verdict == "pass"
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    assert kit.train(kit.trainer(tmp_path), webhook=chat.address).verdict == "pass"
    assert [line.partition("webhook: ")[2] for line in caplog.messages if "webhook" in line] == [
        "the request raised ConnectionRefusedError",
        "it raised FileNotFoundError",
    ]


def test_a_killed_run_is_reported_although_its_worker_lives_on(tmp_path, chat):
    reader, writer = os.pipe()

    def die():
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            kit.train(kit.trainer(tmp_path, callbacks=[kit.AfterFirstStep(die)]), webhook=chat.address)
        finally:
            os._exit(0)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert chat.next().startswith(f"trainguard {KILLED}\n")
    finally:
        os.close(writer)
        os.close(reader)


UNEDITED_LOOP = """
import accelerate, torch
from tests import kit
net, accelerator = kit.model(), accelerate.Accelerator(cpu=True)
loader = torch.utils.data.DataLoader(kit.rows(), 4, collate_fn=kit.collate, num_workers=1)
net, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
for batch in loader:
    accelerator.backward(net(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
"""


def command(folder, chat, *arguments):
    (folder / "pyproject.toml").write_text(f"[tool.trainguard]\nwebhook = '{chat.address}'\n")
    words = [sys.executable, "-m", "trainguard", *map(str, arguments)]
    done = subprocess.run(words, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert chat.secret not in done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_run_posts_a_loops_verdict_at_exit_and_check_posts_nothing(tmp_path, chat):
    (tmp_path / "job.py").write_text(UNEDITED_LOOP)
    assert command(tmp_path, chat, "run", "job.py").returncode == 0
    assert chat.next().startswith(f"trainguard {PASSED}\nRun `job.\N{ZERO WIDTH SPACE}py`")
    (tmp_path / "job.py").write_text(
        "import trainguard\nfrom tests import kit\nguard = trainguard.TrainGuardCallback(on_error='warn', rules=["
        "trainguard.rule('a/b')(lambda context: 'c')])\nbuilt = kit.trainer('out', callbacks=[guard])\n"
        "built.evaluate(kit.rows(4, seed=1))\nbuilt.train()\n"
    )
    assert "a/b" in command(tmp_path, chat, "check", "job.py").stdout
    assert chat.texts() == []


@pytest.mark.slow
def test_a_config_whose_checkpoint_is_unusable(tmp_path, chat):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = command(tmp_path, chat, "run", ROOT / "configs/tiny-causal.yaml", "--set", "resume_from_checkpoint=gone")
    assert done.returncode == 1, done.stderr
    assert "error[checkpoint-not-resumable]" in chat.next()
    assert "fail: 1 error; stopped by trainguard after 0 steps" in chat.next()


@pytest.mark.slow
def test_only_rank_0_posts_and_also_for_the_others(tmp_path, chat, monkeypatch):
    monkeypatch.setenv("TRAINGUARD_WEBHOOK", chat.address)
    script = f"from tests import kit\nkit.train(kit.trainer({str(tmp_path)!r}, data=kit.bad_rows()))"
    (tmp_path / "job.py").write_text(script)
    assert launch(tmp_path / "job.py", torchrun=True).returncode != 0
    assert chat.next().startswith(f"trainguard {BAD_ID} (step ")
    assert chat.next().startswith("trainguard fail: ")
    assert chat.texts() == []
