"""A loop under `trainguard run` has its results counted too."""

from contextlib import closing

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests import kit
from tests.checks.results import runs
from tests.runtime.test_loop import fresh_accelerator  # noqa: F401
from trainguard.runtime.autopatch import AutoGuard


@pytest.mark.parametrize("in_the_epoch", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_shuffled_targets_are_named(tmp_path, in_the_epoch):
    def evaluate():
        model.eval()
        with torch.no_grad():
            for batch in held_out:
                model(batch["input_ids"], batch["attention_mask"])
        model.train()

    with closing(AutoGuard()) as guard:
        accelerator, model = Accelerator(cpu=True, project_dir=tmp_path), runs.TASKS["classification"][0]()
        sets = runs.shuffled(kit.topics(768)), runs.shuffled(kit.topics(384, seed=1))
        loaders = (DataLoader(rows, size, collate_fn=runs.collate) for rows, size in zip(sets, (24, 128), strict=True))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders)
        for step, batch in enumerate(train, 1):
            logits = model(batch["input_ids"], batch["attention_mask"]).logits
            accelerator.backward(torch.nn.functional.cross_entropy(logits, batch["labels"]))
            optimizer.step()
            optimizer.zero_grad()
            if in_the_epoch and step % 15 == 0:
                evaluate()
        if not in_the_epoch:
            evaluate()
        guard.end_loop()
    (finding,) = (each for each in kit.saved_report(tmp_path)["findings"] if each["severity"] != "note")
    assert (finding["rule"], finding["split"]) == (runs.BASELINE, "eval")
    assert "384 eval rows" in finding["message"]
