"""A monitor is told of each evaluation, of its batches and of its end."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests import kit
from trainguard import LoopGuard
from trainguard.checks.monitor import DONE, Monitor
from trainguard.core.facts.batch import Batch
from trainguard.runtime import monitor_set


@pytest.fixture
def events(monkeypatch):
    seen = []

    class Listener(Monitor):
        facts, without_training = (Batch,), True

        def evaluation_start(self, evaluation):
            self.batches = 0

        def evaluation_batch(self, batch):
            self.batches += 1
            return DONE if self.batches == 3 else None

        def evaluation_end(self, evaluation):
            seen.append((evaluation.name, self.reporter.step, self.batches, evaluation.completed, *evaluation.metrics))

    monkeypatch.setattr(monitor_set, "_monitor_classes", lambda reporter: (Listener,))
    return seen


def test_a_trainer(tmp_path, events):
    built = kit.trainer(tmp_path, eval_dataset=kit.rows(), args={"eval_strategy": "steps", "eval_steps": 2})
    kit.train(built)
    built.predict(kit.rows(8))
    assert [event[:5] for event in events] == [
        ("eval", 2, 3, True, "eval_loss"),
        ("eval", 4, 3, True, "eval_loss"),
        ("test", None, 2, True, "test_loss"),
    ]


def test_a_loop_that_may_leave_its_evaluation_early(events):
    model = kit.model()
    optimizer = torch.optim.AdamW(model.parameters())
    guard, loader = LoopGuard(None, model, optimizer), DataLoader(kit.rows(8), 4, collate_fn=kit.collate)
    for epoch in range(2):
        for batch in guard.watch(loader):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for batch in guard.watch(loader):
                model(**batch)
                if epoch:
                    break
    assert [event[2:] for event in events] == [(2, True), (1, True)]
