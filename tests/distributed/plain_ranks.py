"""Plain PyTorch loops under torchrun, in a process group of their own."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests import kit
from trainguard import LoopGuard, TrainGuardError


def train(rows, *, guarded=True, wrapped=True, split=True, every=1):
    model = DistributedDataParallel(kit.model()) if wrapped else kit.model()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 2.0**22)
    sampler = DistributedSampler(rows, shuffle=False) if split else None
    loader = DataLoader(rows, 4, sampler=sampler, collate_fn=kit.collate)
    guard = LoopGuard(None, model, optimizer)
    for number, batch in enumerate(guard.watch(loader) if guarded else loader, 1):
        with model.no_sync() if number % every else nullcontext():
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch).loss / every
            scaler.scale(loss).backward()
        if number % every == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()], guard.report


def fixes(**options):
    return {finding.rule: finding.fix for finding in train(kit.rows(256), **options)[1].findings}


def main(folder):
    dist.init_process_group("gloo")
    weights, report = train(kit.rows(160), every=2)
    same = weights == train(kit.rows(160), guarded=False, every=2)[0]
    seen = {"healthy": [same, report.verdict, kit.loud(report), "replicas-diverged" in report.checked]}
    try:
        train(kit.bad_rows())
    except TrainGuardError as error:
        seen["bad id"] = [(finding.rule, finding.rows, finding.step) for finding in error.findings]
    seen |= {"unwrapped": fixes(wrapped=False), "same data": fixes(split=False)}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
