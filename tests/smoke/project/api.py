"""Uses each part of the Python interface, and verifies what it has saved. It runs on the system's accelerator."""

import sys

import common
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import trainguard
from trainguard import cli


def trainer(**options):
    return common.trainer(common.rows(**options), use_cpu="cpu" in sys.argv)


def passed(report):
    assert report.verdict == "pass" and "token-id-out-of-range" in report.checked, report


plain = trainer()
passed(trainguard.check(plain))
assert trainguard.check(trainer(bad=True)).findings[0].rows == (11,)

guard = trainguard.attach(plain)
plain.train()
plain.save_model()
passed(guard.report)
assert cli.run(["verify", "out"]) == 0

bad = trainer(bad=True)
trainguard.attach(bad)
try:
    bad.train()
    raise AssertionError("the run was not stopped")
except trainguard.TrainGuardError as error:
    assert error.findings[0].rows == (11,)

accelerator, model = Accelerator(cpu="cpu" in sys.argv), common.model()
loader = DataLoader(common.rows(), batch_size=4, collate_fn=common.collate)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
loop = trainguard.LoopGuard(accelerator, model, optimizer)
for batch in loop.watch(loader):
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
passed(loop.report)
print("all parts have run")
