"""Run on each rank: `strategy_ranks.py FOLDER CASE...`. Records what each case gave, or how it failed."""

import json
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import trainguard
from tests import kit

BAD_ROW = 21
"""In order, with four rows a rank, it reaches rank 1 in step 3."""
PARAMETER = "model.layers.0.mlp.down_proj.weight"


def data(fault=None, count=32):
    rows = kit.rows(count, 8, 8)
    if fault == "id":
        rows[BAD_ROW]["input_ids"][2] = 999
    return rows


def plant(net, fault, step):
    """On rank 1 in step 3: a NaN in the forward pass, or in one row of one gradient with a sound loss."""

    def poison(module, args, output):
        if dist.get_rank() != 1 or step() != 3:
            return None
        if fault == "loss":
            return output * torch.nan
        if output.requires_grad:
            module.weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([0]), torch.nan))
        return None

    if fault in ("loss", "gradient"):
        net.get_submodule(PARAMETER.removesuffix(".weight")).register_forward_hook(poison)


def shards(net):
    parts = (getattr(p, "ds_tensor", p).detach() for p in net.parameters())
    return [part.to_local() if isinstance(part, DTensor) else part for part in parts]


def outcome(net, losses):
    return [part.float().numpy().tobytes() for part in shards(net)], losses, kit.random_state()


@contextmanager
def gathers():
    """The sizes of the floating-point tensors that take part in all-gathers."""
    sizes = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(issubclass(kind, DTensor) for kind in types):
                return NotImplemented
            if "c10d" in func.namespace and "allgather" in str(func).replace("_", ""):
                sizes.extend(t.numel() for t in args if isinstance(t, torch.Tensor) and t.is_floating_point())
            return func(*args, **kwargs or {})

    with Counter():
        yield sizes


def healthy(run):
    """`run(guarded)` trains, and returns its outcome and its report."""
    expected, _ = run(False)
    got, report = run(True)
    return {
        "same": got == expected,
        "loud": [f"{finding.rule}: {finding.message}" for finding in report.findings if finding.severity != "note"],
        "verdict": report.verdict,
        "batches": report.coverage.batches,
        "skipped": {entry.rule: entry.reason for entry in report.skipped},
    }


def gathered(run):
    totals = []
    for guarded in (False, True):
        with gathers() as sizes:
            run(guarded)
        totals.append(sizes)
    return totals


def stopped(run, nets):
    try:
        run(True)
    except trainguard.TrainGuardError as error:
        found = [[f.rule, f.step, list(f.ranks), list(f.rows), f.location] for f in error.findings]
        return {"findings": found, "sound": all(part.isfinite().all() for part in shards(nets[-1]))}
    return {"findings": []}


class Cases:
    def __init__(self, folder):
        self.folder, self.nets = folder, []

    def loaded(self, **parallel):
        from transformers.distributed import DistributedConfig

        if not (saved := self.folder / f"{'-'.join(parallel)}{dist.get_rank()}").exists():
            model = kit.model(tie_word_embeddings=bool(parallel.get("tp_size")))
            model.config.save_pretrained(saved)
            torch.save(model.state_dict(), saved / "pytorch_model.bin")
        return AutoModelForCausalLM.from_pretrained(saved, distributed_config=DistributedConfig(**parallel))

    def trainer(self, guarded, net=kit.model, fault=None, rows=None, resume=None, build=kit.trainer, **args):
        self.nets.append(net := net())
        args = {"ddp_find_unused_parameters": False, **args}
        evaluation = data("id" if fault == "eval" else None, 23) if "eval_strategy" in args else None
        built = build(self.folder / "run", net, rows or data(fault), args=args, eval_dataset=evaluation)
        assert built.args.world_size == 2
        if not isinstance(rows, kit.Stream):
            built._get_train_sampler = torch.utils.data.SequentialSampler
        plant(net, fault, lambda: built.state.global_step + 1)
        callback = trainguard.attach(built) if guarded else None
        built.train(resume_from_checkpoint=resume)
        losses = [(entry.get("loss"), entry.get("eval_loss")) for entry in built.state.log_history]
        return outcome(net, losses), callback and callback.report

    def loop(self, guarded, shard=None, fault=None, clip=True, net=kit.model, same_rows=False):
        AcceleratorState._reset_state()
        accelerator = Accelerator(cpu=True)
        self.nets.append(net := net().train())
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(data(fault), batch_size=4, collate_fn=kit.collate)
        model = accelerator.prepare(net) if shard is None else shard(net)
        optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=1e-3))
        if not same_rows:
            loader = accelerator.prepare(loader)
        guard, losses = trainguard.LoopGuard(accelerator, model, optimizer), []
        plant(net, fault, lambda: len(losses) + 1)
        for batch in guard.watch(loader) if guarded else loader:
            accelerator.backward(loss := model(**batch).loss)
            if clip:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return outcome(net, losses), guard.report

    def family(self, name, run, faults=("id", "loss", "gradient")):
        yield name, partial(healthy, run)
        for fault in faults:
            yield f"{name} {fault}", partial(stopped, partial(run, fault=fault), self.nets)

    def all(self):
        evaluating = {"eval_strategy": "steps", "eval_steps": 2}
        fsdp2 = partial(self.trainer, net=partial(self.loaded, fsdp_size=2))
        yield from self.family("fsdp2", fsdp2)
        yield "fsdp2 long", partial(healthy, partial(fsdp2, rows=data(count=144), max_steps=18))
        yield from self.family(
            "fsdp2 evaluation", partial(fsdp2, gradient_accumulation_steps=2, **evaluating), ["eval"]
        )
        yield "fsdp2 gathers", partial(gathered, partial(fsdp2, max_steps=2))
        yield (
            "fsdp2 saving",
            partial(healthy, partial(fsdp2, save_strategy="steps", save_steps=2, save_only_model=True)),
        )
        yield from self.family("fully_shard", partial(self.loop, shard=fully_sharded))
        yield from self.family(
            "fully_shard unclipped", partial(self.loop, shard=fully_sharded, clip=False), ["gradient"]
        )
        yield from self.family("ddp", self.trainer, ["loss", "gradient"])
        split = partial(self.trainer, per_device_train_batch_size=8, accelerator_config={"split_batches": True})
        yield from self.family("split", split, ["id"])
        uneven = partial(self.trainer, rows=data(count=21), max_steps=-1, num_train_epochs=2)
        yield "uneven", partial(healthy, partial(uneven, gradient_accumulation_steps=2))
        yield "uneven unfilled", partial(healthy, partial(uneven, accelerator_config={"even_batches": False}))
        for name, dispatch in (("stream", True), ("stream sharded", False)):
            stream = partial(self.trainer, accelerator_config={"dispatch_batches": dispatch})
            yield name, partial(healthy, partial(stream, rows=kit.Stream(data(count=27))))
            yield f"{name} id", partial(stopped, partial(stream, rows=kit.Stream(data("id"))), self.nets)
        yield from self.family("evaluation", partial(self.trainer, **evaluating), ["eval"])
        yield "resume", partial(self.resume, self.trainer)
        yield from self.family("sft", partial(self.trainer, build=sft), ["id"])
        yield from self.family("loop", self.loop)
        yield from self.family("tp loop", partial(self.loop, shard=tensor_parallel, same_rows=True), ["id"])
        planned = partial(self.loop, net=partial(self.loaded, tp_size=2), shard=lambda net: net, same_rows=True)
        yield from self.family("tp planned", planned, ["id"])
        yield "tp harm", looked_up_beyond
        yield from self.family("fsdp1", partial(self.loop, shard=flat_sharded, clip=False), ["id", "loss"])
        flat = partial(self.loop, shard=partial(flat_sharded, use_orig_params=False), clip=False)
        yield from self.family("fsdp1 flat", flat, ["id"])

    def resume(self, run):
        saving = healthy(partial(run, save_strategy="steps", save_steps=2))
        dist.barrier()
        resumed = healthy(partial(run, resume=str(self.folder / "run" / "checkpoint-2")))
        return resumed if saving["same"] and saving["verdict"] == "pass" and not saving["loud"] else saving


def sft(folder, net, rows, args, eval_dataset):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = kit.arguments(folder, SFTConfig, gradient_checkpointing=False, **args)
    return SFTTrainer(net, config, train_dataset=Dataset.from_list(rows), processing_class=kit.tokenizer())


def fully_sharded(net):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*net.model.layers, net):
        fully_shard(module, mesh=mesh)
    return net


def flat_sharded(net, use_orig_params=True):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=use_orig_params)


def tensor_parallel(net):
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
    return parallelize_module(net, init_device_mesh("cpu", (2,)), plan)


def looked_up_beyond():
    return tensor_parallel(kit.model()).model.embed_tokens(torch.tensor([[999]])).abs().sum().item()


def record(folder, cases, wanted):
    results = {}
    for name, case in cases:
        if not wanted or name.split()[0] in wanted:
            try:
                results[name] = case()
            except Exception:
                results[name] = {"crash": traceback.format_exc()}
            (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
            dist.barrier()


if __name__ == "__main__":
    PartialState(cpu=True)
    record(Path(sys.argv[1]), Cases(Path(sys.argv[1])).all(), sys.argv[2:])
