"""Every layout case that needs two ranks. Each rank writes what it saw to a file."""

import json
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import trainguard
from examples import strided_collective
from tests import kit
from trainguard.checks.layout.facts.buffers import StridedBuffer
from trainguard.checks.layout.readers.heads import read_heads
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.distributed import default_store
from trainguard.distributed.strided_buffers import CollectiveWatch

RANK = int(os.environ["RANK"])
ONE, TWO = (4, 6), (8, 6)
COLLECTIVES = {
    "all_reduce": ([ONE], lambda a: all_reduce(a)),
    "broadcast": ([ONE], lambda a: dist.broadcast(a, 0)),
    "reduce": ([ONE], lambda a: dist.reduce(a, 0)),
    "all_gather": ([ONE] * 3, lambda a, b, c: dist.all_gather([a, b], c)),
    "all_gather_into_tensor": ([TWO, ONE], lambda a, b: dist.all_gather_into_tensor(a, b)),
    "gather": ([ONE] * 3, lambda a, b, c: dist.gather(c, None if RANK else [a, b], 0)),
    "scatter": ([ONE] * 3, lambda a, b, c: dist.scatter(c, None if RANK else [a, b], 0)),
    "reduce_scatter": ([ONE] * 3, lambda a, b, c: dist.reduce_scatter(c, [a, b])),
    "reduce_scatter_tensor": ([ONE, TWO], lambda a, b: dist.reduce_scatter_tensor(a, b)),
    "all_to_all_single": ([ONE], lambda a: dist.all_to_all_single(a, buffer(ONE, "plain", 9))),
}


def buffer(shape, kind, number):
    rows, columns = shape
    strides = {"plain": (columns, 1), "transposed": (1, rows), "gaps": (2 * columns, 2), "rows": (columns + 2, 1)}[kind]
    values = torch.arange(rows * columns).view(shape) + 100.0 * number + 1000 * RANK
    return torch.full((200,), -7.0).as_strided(shape, strides).copy_(values)


def from_all(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def measure():
    """For each argument and layout: whether gloo's result is wrong, and whether the watch says so."""
    cases = {}
    layouts = [("transposed", "transposed"), ("transposed", "plain"), ("plain", "transposed")]
    for name, (shapes, collective) in COLLECTIVES.items():
        for position in range(len(shapes)):
            for kinds in [*layouts, ("gaps", "gaps"), ("rows", "plain")]:
                case, facts = f"{name} {position} {kinds}", []
                given = [buffer(s, kinds[RANK] if i == position else "plain", i) for i, s in enumerate(shapes)]
                expected = [tensor.contiguous().clone() for tensor in given]
                try:
                    collective(*expected)
                except RuntimeError:
                    continue  # An older gloo lacks some collectives.
                watch = CollectiveWatch(facts.append, partial(dist.PrefixStore, case, default_store()))
                with Patcher() as patcher:
                    watch.install(patcher)
                    collective(*given)
                wrong = not all(map(torch.equal, given, expected)) and not (name == "reduce" and RANK)
                assert all(isinstance(fact, StridedBuffer) for fact in facts), facts
                cases[case] = [any(from_all(wrong)), any(from_all(bool(facts)))]
    return cases


class Acting(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.inner, self.action = kit.PlainLM(), action

    def forward(self, input_ids, attention_mask=None, labels=None):
        self.action()
        return self.inner(input_ids, labels=labels)


def outcome(built):
    try:
        return kit.loud(kit.train(built))
    except trainguard.TrainGuardError as error:
        return [f"{finding.rule}: {finding.message} at {finding.location}" for finding in error.findings]
    finally:
        dist.barrier()


def parallel_llama(mesh, key_value, **style):
    net = kit.model(num_key_value_heads=key_value, num_hidden_layers=1)
    plan = {name: ColwiseParallel(**style) for name in ("q_proj", "k_proj", "v_proj")}
    plan["o_proj"] = RowwiseParallel(input_layouts=style.get("output_layouts"))
    parallelize_module(net.model.layers[0].self_attn, mesh, plan)
    return net


def main(folder):
    strided_collective.main()
    untouched = dict(vars(dist.ProcessGroup))
    mesh, seen = init_device_mesh("cpu", (2,)), {"gloo": measure()}

    def acting(action):
        return kit.trainer(folder, Acting(action), args={"max_steps": 2})

    def sharded_linear(rows):
        local = torch.ones(3 - RANK, 4)
        weight = DTensor.from_local(local, mesh, [Shard(0)], shape=(rows, 4), stride=(4, 1))
        nn.functional.linear(DTensor.from_local(torch.ones(2, 4), mesh, [Replicate()]), weight)

    def healthy():
        all_reduce(torch.ones(3, 4).t())
        all_reduce(torch.tensor([1 + 2j]).real)
        all_reduce(torch.ones(3, 4)[:, 0].contiguous())
        dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(3, 4)[:, 0])
        sharded_linear(5)

    report = kit.assert_unchanged(lambda: acting(healthy))
    assert not [entry for entry in report.skipped if entry.rule == "noncontiguous-collective"]
    table = torch.ones(3, 4)
    seen["by name"] = outcome(acting(lambda: all_reduce(table[:, 0])))
    assert table.eq(1).all()
    seen["refused"] = outcome(acting(lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4, 2)[:, 0])))
    seen["metadata"] = outcome(acting(lambda: sharded_linear(8)))
    # Rank 1 is inside the broadcast when rank 0 stops, and no launcher ends it here, so this group gives up soon.
    brief = dist.new_group(timeout=timedelta(seconds=3))
    seen["order"] = outcome(acting(lambda: dist.broadcast(torch.ones(4, 3) if RANK else table.t(), 0, brief)))

    ids = torch.arange(5, 12).view(1, -1)
    for name, key_value, style in (("cut", 1, {}), ("whole", 2, {}), ("gathered", 1, {"output_layouts": Replicate()})):
        net = parallel_llama(mesh, key_value, **style)
        try:
            net(ids)
            runs = True
        except RuntimeError:
            runs = False
        seen[name] = [runs, kit.loud(trainguard.check(kit.trainer(folder, net)))]
    for key_value in (1, 2):
        kit.model(num_key_value_heads=key_value, num_hidden_layers=1).save_pretrained(folder / f"kv{key_value}")
        dist.barrier()
        net = AutoModelForCausalLM.from_pretrained(folder / f"kv{key_value}", tp_plan="auto")
        # accelerate builds no Trainer around such a model on CPUs.
        (heads,) = read_heads(net)
        seen[f"planned {key_value}"] = [heads.query, heads.query_shards, heads.key_value, heads.key_value_shards]
    assert dict(vars(dist.ProcessGroup)) == untouched
    (folder / f"rank{RANK}.json").write_text(json.dumps(seen))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    dist.destroy_process_group()
