"""Run on each rank: `two_ranks.py FOLDER [FAULT]`. With a fault it dies of it; without, it records many runs."""

import json
import sys
from pathlib import Path

import torch

import trainguard
from tests import kit


def build(folder, fault=None, **args):
    data = kit.rows(32, 8, 8)
    net = kit.model()
    if fault == "id":
        data[21]["input_ids"][2] = 999
    if fault == "none":
        data[21]["input_ids"] = None
    if fault == "view":
        net = kit.PlainLM()
    built = kit.trainer(folder, net, data, args={"ddp_find_unused_parameters": False, **args})
    built._get_train_sampler = torch.utils.data.SequentialSampler
    assert built.args.world_size == 2
    if fault == "view" and built.args.process_index == 1:
        net.register_forward_pre_hook(
            lambda *_: setattr(net.mixer, "merge", "view") if built.state.global_step == 2 else None
        )
    return built


def record(folder):
    results = {}
    for name, args in {"sharded": {}, "dispatched": {"accelerator_config": {"dispatch_batches": True}}}.items():
        kit.assert_unchanged(lambda args=args: build(folder, gradient_accumulation_steps=2, **args))
        for fault in ("id", "none"):
            built = build(folder, fault, **args)
            finding = kit.stopped(built)
            results[f"{name} {fault}"] = [finding.rule, finding.rows, finding.step, built.state.global_step]
    built = build(folder)
    trainguard.attach(built)
    try:
        built.evaluate(build(folder, "id").train_dataset)
    except trainguard.TrainGuardError as error:
        results["eval"] = [error.findings[0].ranks, error.findings[0].rows]
    (folder / f"rank{built.args.process_index}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        kit.train(build(Path(sys.argv[1]), sys.argv[2]))
    else:
        record(Path(sys.argv[1]))
