import json
import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from callbacks import webhook
from callbacks.custom_rule import unknown_tokens
from callbacks.rescue import Rescue
from tests import kit
from trainguard import TrainGuardError


def build(folder, value, callback):
    data = kit.rows()
    data[11]["input_ids"][:4] = [value] * 4
    built = kit.trainer(folder, data=data, callbacks=[callback], processing_class=kit.tokenizer())
    built._get_train_sampler = torch.utils.data.SequentialSampler
    return built


def test_the_webhook_gets_the_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bodies = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(TrainGuardError):
            build(tmp_path, 999, webhook.WebhookAlert(f"http://127.0.0.1:{server.server_port}/")).train()
        assert bodies.get(timeout=30)["finding"]["rows"] == [11]


def test_training_ends_while_a_dead_webhook_has_still_not_answered(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        alert = webhook.WebhookAlert(f"http://127.0.0.1:{silent.getsockname()[1]}/", rules=[unknown_tokens])
        build(tmp_path, kit.UNK, alert).train()
        assert kit.only(alert.report, "example/unknown-tokens").step == 3
        silent.settimeout(30)
        with silent.accept()[0] as connection:
            assert connection.recv(4) == b"POST"
            assert any(thread.name.endswith("(_post)") for thread in threading.enumerate())


def test_a_rescued_run_resumes(tmp_path):
    failing = build(tmp_path, 999, Rescue())
    with pytest.raises(TrainGuardError):
        failing.train()
    (batch,) = torch.load(tmp_path / "_rescue" / "batches.pt")
    assert 999 in batch["input_ids"]
    fixed = build(tmp_path, 7, callback := Rescue())
    fixed.train(resume_from_checkpoint=str(tmp_path / "_rescue"))
    assert (fixed.state.global_step, callback.report.coverage.batches, kit.loud(callback.report)) == (4, 2, [])
