"""`nn.DataParallel`, which on a machine without GPUs only calls its module."""

import pytest
import torch
from accelerate import Accelerator

from tests import kit
from trainguard import LoopGuard, TrainGuardError


def train(rows, *, guarded):
    accelerator, model = Accelerator(cpu=True), torch.nn.DataParallel(kit.model().train())
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=1e-3))
    loader = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=kit.collate)
    guard = LoopGuard(accelerator, model, optimizer)
    for batch in guard.watch(loader) if guarded else loader:
        accelerator.backward(model(**batch).loss.mean())
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()], guard.report


def test_a_healthy_run_is_unchanged():
    weights, report = train(kit.rows(), guarded=True)
    assert weights == train(kit.rows(), guarded=False)[0]
    assert (kit.loud(report), report.verdict) == ([], "pass")


def test_a_bad_id_is_named_with_its_row():
    rows = kit.rows()
    rows[9]["input_ids"][2] = 999
    with pytest.raises(TrainGuardError) as caught:
        train(rows, guarded=True)
    (finding,) = caught.value.findings
    assert (finding.rule, finding.step, finding.rows) == ("token-id-out-of-range", 3, (9,))
