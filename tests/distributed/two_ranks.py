"""Run on each rank: `two_ranks.py FOLDER ENDING [GROUP ...]`. Records the groups of runs, then dies of the ending."""

import ctypes
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from transformers import TrainerCallback

import trainguard
from tests import kit
from trainguard.distributed import side_group
from trainguard.distributed.group import Ranks

LAST = int(os.environ["WORLD_SIZE"]) - 1
RANK = int(os.environ["RANK"])
ROW = 21 if LAST == 1 else 45
"""It is in the last rank's third batch."""
NAP = 3.0


def build(folder, fault=None, **args):
    data = kit.rows(16 * (LAST + 1), 8, 8)
    net = kit.PlainLM() if fault == "view" else kit.model()
    if fault == "id":
        data[ROW]["input_ids"][2] = 999
    if fault == "none":
        data[ROW]["input_ids"] = None
    if fault == "common":
        for row in data:
            row["input_ids"][2] = 999
    built = kit.trainer(folder, net, data, args={"ddp_find_unused_parameters": False, **args})
    built._get_train_sampler = torch.utils.data.SequentialSampler
    assert built.args.world_size == LAST + 1

    def at_step_3(action):
        return lambda *seen: action(*seen) if built.state.global_step == 2 and RANK == LAST else None

    if fault == "view":
        net.register_forward_pre_hook(at_step_3(lambda *_: setattr(net.mixer, "merge", "view")))
    if fault == "nan loss":
        net.model.norm.register_forward_hook(at_step_3(lambda _, __, out: out * torch.nan))
    if fault == "nan gradient":
        net.model.norm.register_forward_hook(at_step_3(lambda _, __, out: out + (out * 0).sqrt()))
    if fault == "killed":
        net.register_forward_pre_hook(at_step_3(lambda *_: os.kill(os.getpid(), signal.SIGKILL)))
    return built


def stop(built):
    """The diagnosis, and whether the weights are those of the last whole step."""
    weights = [kit.outcome(built)[0]]

    class Keep(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            weights.append(kit.outcome(built)[0])

    built.add_callback(Keep())
    finding = kit.stopped(built)
    kept = kit.outcome(built)[0] == weights[-1]
    return [finding.rule, finding.ranks, finding.rows, finding.step, built.state.global_step, kept]


def loading(folder):
    for name, args in {"sharded": {}, "dispatched": {"accelerator_config": {"dispatch_batches": True}}}.items():
        kit.assert_unchanged(partial(build, folder, gradient_accumulation_steps=2, **args))
        for fault in ("id", "none"):
            yield f"{name} {fault}", stop(build(folder, fault, **args))
    built = build(folder)
    trainguard.attach(built)
    try:
        built.evaluate(build(folder, "id").train_dataset)
    except trainguard.TrainGuardError as error:
        yield "eval", [error.findings[0].ranks, error.findings[0].rows]


def healthy(folder):
    def with_a_collective_in_the_model():
        built = build(folder, gradient_accumulation_steps=2)
        built.eval_dataset, built.args.eval_strategy = kit.rows(8, 8, 8), "epoch"
        built.model.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.ones(1)))
        return built

    def predicting_on_one_rank():
        class Peek(TrainerCallback):
            def on_step_end(self, *args, model, **kwargs):
                if RANK == 0:
                    built.prediction_step(model, kit.collate(kit.rows(2)), True)

        built = build(folder, average_tokens_across_devices=False)
        built.add_callback(Peek())
        return built

    yield "healthy", [kit.assert_unchanged(f).verdict for f in (with_a_collective_in_the_model, predicting_on_one_rank)]


def faults(folder):
    for fault in ("id", "common", "nan loss", "nan gradient"):
        yield fault, stop(build(folder, fault))
    finding = kit.only(kit.train(build(folder, "nan gradient"), on_error="warn"), "nonfinite-update")
    yield "warned", [finding.ranks, finding.rows]


def traffic(folder):
    """What the guard sends in a run of 4 steps and in one of 12, with a warning that repeats at every step."""
    for steps in (4, 12):
        built = build(folder, max_steps=steps)
        callback = trainguard.attach(built)
        calls = []

        class Repeat(TrainerCallback):
            def on_step_begin(self, *args, callback=callback, **kwargs):
                callback._hooks.session.guard.reporter.add([trainguard.Finding("mine", "note", "again")])

        built.add_callback(Repeat())
        gather = Ranks.exchange
        Ranks.exchange = lambda *args, calls=calls, gather=gather: calls.append(1) or gather(*args)
        built.train()
        Ranks.exchange = gather
        yield (
            f"traffic {steps}",
            [len(calls), kit.only(callback.report, "mine").count, callback.report.coverage.batches],
        )


def nap(*_):
    time.sleep(NAP)


def nap_with_the_gil():
    ctypes.PyDLL(None).sleep(int(NAP))


class Sleepy(list):
    def __getitem__(self, index):
        if index == 16:
            nap()
        return super().__getitem__(index)


def stalls(folder):
    def run(built, **settings):
        report = kit.train(built, **settings)
        found = [finding for finding in report.findings if finding.rule == "rank-stalled" and (finding.step or 0) > 1]
        return [[finding.severity, finding.ranks, finding.step, finding.evidence["stack"][-1:]] for finding in found]

    def napping(ranks, nap=nap):
        built = build(folder)
        built.model.register_forward_pre_hook(
            lambda *_: nap() if built.state.global_step == 2 and RANK in ranks else None
        )
        return built

    os.environ["TRAINGUARD_STALL_SECONDS"] = "1.2"
    yield "forward", run(napping([LAST]), severity={"rank-stalled": "error"})
    built = build(folder)
    built.train_dataset = Sleepy(built.train_dataset)
    yield "loader", run(built)
    yield "frozen", run(napping([LAST], nap_with_the_gil))
    yield "all slow", run(napping(range(LAST + 1)))
    built = build(folder, save_strategy="steps", save_steps=3, save_only_model=True)
    built.model.register_state_dict_pre_hook(lambda *_: nap() if built.state.global_step == 3 and RANK == 0 else None)
    yield "checkpoint", run(built)
    del os.environ["TRAINGUARD_STALL_SECONDS"]


def end(folder, ending):
    built = build(folder, "view" if ending == "stranded" else ending)
    try:
        kit.train(built)
    except trainguard.TrainGuardError:
        if ending == "stranded":  # Its connections stay open, so rank 0's all-reduce never fails.
            try:
                while dist.distributed_c10d._get_default_store().num_keys():
                    time.sleep(0.2)
            except RuntimeError:
                pass
        raise


if __name__ == "__main__":
    folder, ending, *groups = Path(sys.argv[1]), *sys.argv[2:]
    if LAST > 1 and RANK == 1:  # It has no local sockets, so the votes of this run take both kinds of link.
        side_group.sys = SimpleNamespace(platform="darwin")
    results = {name: result for group in groups for name, result in globals()[group](folder / "earlier")}
    folder.mkdir(exist_ok=True)
    (folder / f"rank{RANK}.json").write_text(json.dumps(results))
    os.write(2, b"THE ENDING\n" if RANK == 0 else b"")
    end(folder, ending)
