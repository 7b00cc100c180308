"""Run on each of three ranks: `agreement_ranks.py FOLDER`. Records what every case found."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.local_sgd import LocalSGD
from accelerate.state import AcceleratorState
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer, TrainerCallback

import trainguard
from tests import kit
from trainguard.core.catalogue import catalogue
from trainguard.distributed.group import Ranks
from trainguard.distributed.invariants import SameWeights

RANK, SIZE, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
OTHERS = [rule.id for rule in catalogue().values() if rule.family != "ranks"]
ROWS = [{"input_ids": [i, i + 1, i + 2], "id": i} for i in range(72)]


def summary(report, net, **more):
    """`equal` is measured without the guard's help."""
    weights = [None] * SIZE
    if dist.is_initialized() and net is not None:
        dist.all_gather_object(weights, [p.tolist() for p in net.parameters()])
    loud = [vars(finding) for finding in report.findings if finding.severity != "note"]
    skipped = [entry.rule for entry in report.skipped]
    return {"findings": loud, "skipped": skipped, "equal": weights.count(weights[0]) == SIZE, **more}


class Nudge(TrainerCallback):
    """Moves the last element of the model by the least amount possible."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2 and RANK == 1:
            model.head.bias.data.view(torch.int32)[-1] += 1


class OwnGradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        model.head.bias.grad += RANK


class Casting(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        model.double()


class Bypassing(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model.module(**inputs)["loss"]


class Unprepared(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 4, collate_fn=kit.collate)


class Presplit(Trainer):
    def _get_train_sampler(self, *args):
        return DistributedSampler(self.train_dataset)


def build(cls=Trainer, callbacks=None, **args):
    args = {"ddp_find_unused_parameters": False, "logging_strategy": "no", **args}
    return kit.trainer(FOLDER, kit.PlainLM(), kit.rows(96), cls=cls, callbacks=callbacks, args=args)


def train(built, **settings):
    callback, stopped = trainguard.attach(built, **{"ignore": OTHERS, **settings}), False
    try:
        built.train()
    except trainguard.TrainGuardError:
        stopped = True
    return summary(callback.report, built.model, stopped=stopped, updates=built.state.global_step)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(3, 6), nn.Linear(6, 1, bias=False)
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, input_ids):
        self.seen = self.seen + input_ids.sum()
        return self.down(self.up(input_ids / 72)).square().mean()


def collate(rows):
    return {"input_ids": torch.tensor([row["input_ids"] for row in rows])}


def loop(data=ROWS, *, net=None, wrap=True, split=True, epochs=1, local=False, after=None, sampler=None, **options):
    hook = options.pop("hook", None)
    accelerator = Accelerator(**{"cpu": True, **options})
    sharded, net = net is not None and not wrap, Net() if net is None else net
    model = accelerator.prepare(net) if wrap else net
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
    loader = DataLoader(data, 4, sampler=sampler, collate_fn=collate)
    loader = accelerator.prepare(loader) if split else loader
    guard, seen, stopped = trainguard.LoopGuard(accelerator, model, optimizer, ignore=OTHERS), set(), False
    try:
        with LocalSGD(accelerator, model, 5) if local else nullcontext() as averaging:
            for _ in range(epochs):
                for batch in guard.watch(loader):
                    seen.update(batch["input_ids"][:, 0].tolist())
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch))
                        optimizer.step()
                        optimizer.zero_grad()
                    if local:
                        averaging.step()
                    if after:
                        after(net)
    except trainguard.TrainGuardError:
        stopped = True
    shares = [seen] * SIZE
    if dist.is_initialized():
        dist.all_gather_object(shares, seen)
    return summary(guard.report, None if sharded else net, stopped=stopped, rows=len(set().union(*shares)))


def keep_own_gradients(state, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def traffic():
    """The sizes of all votes and the number of exchanges, in a short and a long healthy run."""
    counts, vote, exchange = [], Ranks.vote, Ranks.exchange
    for steps in (3, 7):
        calls = []
        Ranks.vote = lambda self, values, calls=calls: calls.append(len(values)) or vote(self, values)
        Ranks.exchange = lambda self, value, calls=calls: calls.append("exchange") or exchange(self, value)
        train(build(max_steps=steps))
        counts.append(calls)
    Ranks.vote, Ranks.exchange = vote, exchange
    return counts


def broken_on_one_rank():
    digest, reraise = SameWeights.digest, os.environ.pop("TRAINGUARD_RERAISE", "")
    if RANK == 0:
        SameWeights.digest = lambda *_: 1 / 0
    result = train(build(Bypassing))
    SameWeights.digest, os.environ["TRAINGUARD_RERAISE"] = digest, reraise
    return result


def ignoring():
    net = Net()
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["up.bias"])
    return net


def tensor_parallel():
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(Net(), init_device_mesh("cpu", (SIZE,), mesh_dim_names=("tp",)), plan)


def fsdp():
    return fully_shard(Net(), mesh=init_device_mesh("cpu", (SIZE,)))


def stream(shards=1):
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(shards)


def cases():
    local_rank = os.environ.pop("LOCAL_RANK")
    yield "alone", loop(cpu=False)
    yield "joins without LOCAL_RANK", dist.is_initialized()
    os.environ["LOCAL_RANK"] = local_rank
    AcceleratorState._reset_state(reset_partial_state=True)
    yield "unchanged", bool(kit.assert_unchanged(lambda: build(max_steps=18, gradient_accumulation_steps=2)))
    yield "traffic", traffic()
    yield "nudged", train(build(callbacks=[Nudge()], max_steps=30, optim="sgd", learning_rate=1e-12))
    yield "bypassed", train(build(Bypassing))
    yield "bypassed, warning", train(build(Bypassing, max_steps=6), on_error="warn")
    yield "own gradient", train(build(callbacks=[OwnGradient()], max_steps=30))
    yield "cast", train(build(callbacks=[Casting()], max_steps=30))
    yield "unprepared", train(build(Unprepared))
    yield "presplit", train(build(Presplit))
    yield "steps", train(build(max_steps=4 + (RANK == 2)))
    yield "fsdp asked", train(build(fsdp=True, fsdp_config={"sync_module_states": False}))
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    yield "on_error", train(build(Bypassing), on_error="warn" if RANK else "raise")
    yield "ignore", train(build(Bypassing), ignore=OTHERS if RANK else [*OTHERS, "ranks"])
    yield "broken", broken_on_one_rank()
    yield "loop", loop(ROWS[:70], epochs=4, gradient_accumulation_steps=2)
    yield "loop nudged", loop(epochs=4, after=lambda net: net.up.bias.data.add_(RANK == 2))
    yield "frozen", loop(epochs=4, after=lambda net: net.frozen.data.add_(RANK == 2))
    yield "ignored parameter", loop(net=ignoring(), epochs=4)
    yield "local sgd", loop(epochs=4, local=True)
    yield "own hook", loop(epochs=4, hook=keep_own_gradients)
    yield "unwrapped", loop(wrap=False)
    yield "loop unprepared", loop(split=False)
    yield "two share", loop(ROWS[RANK // 2 :: 2], split=False, epochs=3)
    yield "padded", loop(ROWS[:4], epochs=6)
    yield "all alike", loop(ROWS[:1] * 72)
    yield "own sampler", loop(sampler=DistributedSampler(ROWS), split=False)
    yield "sampler twice", loop(sampler=DistributedSampler(ROWS))
    yield "list twice", loop(ROWS[RANK::SIZE])
    yield "table twice", loop(split_dataset_by_node(datasets.Dataset.from_list(ROWS), RANK, SIZE))
    yield "table", loop(datasets.Dataset.from_list(ROWS).shuffle(0))
    for dispatch in (True, False):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        yield f"stream {dispatch}", loop(stream(3), dataloader_config=config)
        yield f"stream twice {dispatch}", loop(split_dataset_by_node(stream(), RANK, SIZE), dataloader_config=config)
    yield "files twice", loop(split_dataset_by_node(stream(9), RANK, SIZE), dataloader_config=config)
    yield "opaque stream", loop(kit.Stream(ROWS))
    yield "own stream", loop(split_dataset_by_node(stream(), RANK, SIZE), split=False)
    yield "tensor parallel", loop(net=tensor_parallel(), wrap=False, split=False)
    if hasattr(torch.cpu.Stream, "record_event"):  # Older versions cannot run FSDP on CPUs.
        yield "fsdp", loop(net=fsdp(), wrap=False)
        yield "fsdp unprepared", loop(net=fsdp(), wrap=False, split=False)


if __name__ == "__main__":
    results = {}
    for name, result in cases():
        results[name] = result
        (FOLDER / f"rank{RANK}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
