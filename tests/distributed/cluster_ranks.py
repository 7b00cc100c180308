"""Run on each rank: `cluster_ranks.py FOLDER/NODE`. Runs in which one rank, or the network, differs from the rest."""

import faulthandler
import json
import logging
import math
import os
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

import trainguard
from tests import kit
from trainguard.checks.monitor import Monitor
from trainguard.checks.results.monitors.base import ResultMonitor
from trainguard.checks.update.monitors.step.monitor import StepMonitor
from trainguard.distributed import checksums, group, side_group
from trainguard.distributed.store_channel import wait_until
from trainguard.runtime import guard as guard_module

RANK, SIZE, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1]).parent
LAST = SIZE - 1
DRY_RUNS = ["cross-row-leak", "future-token-leak", "padding-leak", "packed-sample-leak", "save-would-fail"]
"""They take time, and only the runs with failing monitors need them."""


class Lines(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def trainer(guarded, callback=None, prepare=None, ignore=DRY_RUNS, parts=dict, **args):
    args = {"ddp_find_unused_parameters": False, "max_steps": 3, "logging_strategy": "no", **args}
    usual = {"net": kit.PlainLM(), "data": kit.rows(48), "eval_dataset": kit.rows(12)}
    built = kit.trainer(FOLDER / "run", args=args, **usual | parts())
    if callback is not None:
        built.add_callback(callback(built))
    if prepare is not None:
        prepare(built)
    guard = trainguard.attach(built, ignore=ignore) if guarded else None
    built.train()
    return kit.outcome(built)[0], guard and guard.report


def loop(guarded, before=None, during=None, after=None, shard=False, ignore=DRY_RUNS):
    AcceleratorState._reset_state()
    accelerator, net = Accelerator(cpu=True), kit.model() if shard else kit.PlainLM()
    model = fully_shard(net, mesh=init_device_mesh("cpu", (SIZE,))) if shard else accelerator.prepare(net)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
    loader = accelerator.prepare(DataLoader(kit.rows(12 * SIZE), 4, collate_fn=kit.collate))
    guard = trainguard.LoopGuard(accelerator, model, optimizer, ignore=ignore) if guarded else None
    watch = guard.watch if guarded else iter
    before, during, after = (partial(action, net, watch) if action else tuple for action in (before, during, after))
    before()
    for _ in range(2):
        for batch in watch(loader):
            during()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        after()
    return [(p.to_local() if shard else p).tolist() for p in net.parameters()], guard and guard.report


@cache
def unguarded(run):
    return run(False)[0]


def compared(run, *changes, guarded=True, **options):
    """A run under the changes, held against the same run without them and without a guard."""
    expected = unguarded(run)
    lines = Lines()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(group, "_missed", set()))
        stack.enter_context(mock.patch.object(logging.getLogger("trainguard"), "handlers", [lines]))
        for change in changes:
            stack.enter_context(change)
        got, report = run(guarded, **options)
    dist.barrier()
    seen = {"same": got == expected, "lines": lines.lines}
    if report is None:
        return seen
    loud = [[finding.rule, finding.location] for finding in report.findings if finding.severity != "note"]
    skipped = [[entry.rule, entry.reason] for entry in report.skipped]
    return seen | {"verdict": report.verdict, "loud": loud, "skipped": skipped, "batches": report.coverage.batches}


def on(rank, change):
    return change if rank == RANK else nullcontext()


def impatient():
    """For runs in which the others are certain not to come, so that a longer wait would change nothing."""
    return mock.patch.multiple(group, ARRIVAL_TIMEOUT_SECONDS=0.1, LATE_JOIN_SECONDS=0.1)


def catching_bugs():
    return mock.patch.dict(os.environ, TRAINGUARD_RERAISE="")


def new_side_group():
    return mock.patch.object(side_group, "_latest", None)


def no_interface():
    """The run's own groups exist by then, or are not gloo's on a real cluster."""
    form = side_group.gloo_group

    def form_without_interface(*args):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="nosuchif0"):
            return form(*args)

    return mock.patch.object(side_group, "gloo_group", form_without_interface)


@contextmanager
def hanging():
    released = threading.Event()
    with mock.patch.object(side_group, "gloo_group", lambda *_: released.wait() / 0):
        yield
    released.set()


def side_groups():
    yield "no gloo", compared(trainer, new_side_group(), no_interface(), eval_strategy="epoch")
    yield "no gloo on one", compared(loop, new_side_group(), on(LAST, no_interface()))
    soon = mock.patch.object(side_group, "SETUP_SECONDS", 0.5)
    yield "gloo hangs on one", compared(trainer, new_side_group(), soon, on(LAST, hanging()))
    bug = on(LAST, failing(StepMonitor, "loss"))
    yield "no gloo and a bug", compared(trainer, new_side_group(), no_interface(), catching_bugs(), bug)


def late_ranks():
    def in_step_1(built, late):
        """The late rank comes only when another is in its first pass, which it has begun without a vote."""
        signal = FOLDER / f"begun{late}"
        built.model.register_forward_pre_hook(lambda *_: signal.touch() if torch.is_grad_enabled() else None)

        class Late(TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                if late == RANK:
                    wait_until(signal.exists, math.inf)

        built.add_callback(Late())

    for late in (0, LAST):
        early = nullcontext() if late == RANK else mock.patch.object(group, "ARRIVAL_TIMEOUT_SECONDS", 0.1)
        patient = mock.patch.object(group, "LATE_JOIN_SECONDS", 120)
        run = partial(trainer, per_device_train_batch_size=4 - (RANK == LAST), average_tokens_across_devices=False)
        yield f"late {min(late, 1)}", compared(run, patient, early, prepare=partial(in_step_1, late=late))


@contextmanager
def alone():
    """How a program evaluates on one rank without a gather."""
    changes = {"distributed_type": DistributedType.NO}
    with mock.patch.dict(PartialState._shared_state, changes), mock.patch.dict(AcceleratorState._shared_state, changes):
        yield


class OnRankZero(TrainerCallback):
    def __init__(self, built):
        self.built = built

    def on_step_begin(self, *args, **kwargs):
        built = self.built
        if RANK == 0:
            with alone(), mock.patch.object(built, "gather_function", lambda value: value):
                built.predict(kit.rows(20))
                built.evaluate()
                built.prediction_step(built.model, kit.collate(kit.rows(2)), True)
                built.save_model(str(FOLDER / "saved"))

    on_step_end = on_step_begin


def evaluate_on_rank_zero(net, watch):
    with torch.no_grad():
        for batch in watch(DataLoader(kit.rows(8), 4, collate_fn=kit.collate)) if RANK == 0 else ():
            net(**batch)


def evaluate_unevenly(net, watch):
    with torch.no_grad():
        for batch in watch(DataLoader(kit.rows(8 + 4 * RANK), 4, collate_fn=kit.collate)):
            net(**batch)


def single_rank_paths():
    def impatient_but_for_training():
        return mock.patch.object(group, "_arrival_timeout", lambda occasion: 120 if occasion == group.TRAINING else 0.1)

    yield "callback", compared(partial(trainer, callback=OnRankZero), impatient_but_for_training())
    everywhere = dict.fromkeys(("before", "during", "after"), evaluate_on_rank_zero)
    yield "loop evaluates", compared(partial(loop, **everywhere), impatient_but_for_training())
    yield "uneven evaluation", compared(partial(loop, after=evaluate_unevenly), impatient_but_for_training())


def failing(owner, name):
    return mock.patch.object(owner, name, lambda *args, **kwargs: 1 / 0)


@contextmanager
def all_failing(hook):
    with ExitStack() as stack:
        for kind in (*Monitor.__subclasses__(), *ResultMonitor.__subclasses__()):
            if hook in vars(kind):
                stack.enter_context(failing(kind, hook))
        yield


def bugs():
    saving = partial(trainer, save_strategy="steps", save_steps=2, save_only_model=True, eval_strategy="epoch")
    for rank, hook in ((0, "prepare"), (LAST, "start"), (0, "batch"), (LAST, "loss"), (LAST, "before_update")):
        yield f"bug in {hook}", compared(saving, catching_bugs(), on(rank, all_failing(hook)), ignore=[])
    for rank in (0, LAST):
        yield (
            f"bug in create {min(rank, 1)}",
            compared(trainer, catching_bugs(), on(rank, failing(guard_module, "ModelDryRun"))),
        )
    yield "bug in a vote", compared(trainer, catching_bugs(), on(LAST, failing(guard_module.ConsistencyVote, "act_on")))
    if hasattr(torch.cpu.Stream, "record_event"):  # Older versions cannot run FSDP on CPUs.
        sharded = partial(loop, shard=True)
        yield "bug when sharded", compared(sharded, catching_bugs(), on(LAST, failing(StepMonitor, "loss")))
        yield "ignored when sharded", compared(sharded, ignore=DRY_RUNS + ["nonfinite-update"] * (RANK == 0))


def some_guards():
    yield "guard on rank 0", compared(trainer, impatient(), guarded=RANK == 0)
    yield "loop guard on the last", compared(loop, impatient(), guarded=RANK == LAST)
    yield "off on the last", compared(trainer, impatient(), on(LAST, mock.patch.dict(os.environ, TRAINGUARD="off")))
    yield "guards again", compared(trainer)


def frozen():
    reads, names, bit_sum = Counter(), {}, checksums.bit_sum

    def freeze(built):
        built.model.words.requires_grad_(False)
        names.update({p: name for name, p in built.model.named_parameters()})

    counting = mock.patch.object(
        checksums, "bit_sum", lambda p: reads.update([names[p]] if p in names else []) or bit_sum(p)
    )
    yield "frozen", compared(partial(trainer, prepare=freeze, max_steps=64), counting) | {"reads": reads}


LENGTH = 12 * SIZE


def answers(rows, prompt):
    ids = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(LENGTH) < prompt, -100)}


def stretch(rows, prompt):
    """What DeepSpeed's Ulysses hands this rank: its stretch of the rows, with labels that were shifted before."""
    batch = answers(rows, prompt)
    batch["position_ids"] = torch.arange(LENGTH).expand_as(batch["labels"])
    batch["shift_labels"] = batch["labels"] = torch.nn.functional.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
    return {key: value.chunk(SIZE, dim=1)[RANK].clone() for key, value in batch.items()}


class ContextParallel(Trainer):
    """accelerate refuses context parallelism on CPU ranks, so this enters torch's as Trainer would."""

    def _prepare_context_parallel_inputs(self, model, inputs):
        inputs["shift_labels"] = torch.nn.functional.pad(inputs["labels"], (0, 1), value=-100)[:, 1:].contiguous()
        buffers = list(inputs.values())
        options = {"buffers": buffers, "buffer_seq_dims": [1] * len(buffers), "no_restore_buffers": set(buffers)}
        return partial(context_parallel, self.mesh, **options), inputs


class OwnLoss(ContextParallel):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs, **kwargs)


class InBatchNegatives(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(kit.VOCAB, 8)

    def forward(self, input_ids, attention_mask=None, labels=None):
        own = self.words(input_ids).mean(1)
        everyone = [torch.empty_like(own) for _ in range(SIZE)]
        dist.all_gather(everyone, own.detach())
        everyone[RANK] = own
        targets = torch.arange(len(own)) + len(own) * RANK
        return {"loss": torch.nn.functional.cross_entropy(own @ torch.cat(everyone).T, targets)}


def cut_rows():
    def run(collate, prompt, cls=Trainer, steps=3):
        def parts():
            net, data = kit.model(), kit.rows(48, LENGTH, LENGTH)
            net.set_attn_implementation("eager")  # Ring attention has no CPU kernel.
            collator = partial(collate, prompt=prompt)
            return {"net": net, "data": data, "collator": collator, "cls": cls, "processing_class": kit.tokenizer()}

        return compared(partial(trainer, parts=parts, max_steps=steps))

    ContextParallel.mesh = init_device_mesh("cpu", (SIZE,))
    yield "sequence", run(stretch, LENGTH - 4)
    yield "sequence, no targets", run(stretch, LENGTH)
    yield "context", run(answers, LENGTH - 4, ContextParallel, steps=20)
    yield "context, own loss", run(answers, LENGTH - 4, OwnLoss)
    yield "context, own loss, no targets", run(answers, LENGTH, OwnLoss)
    gathering = partial(trainer, parts=lambda: {"net": InBatchNegatives()}, eval_strategy="epoch")
    yield "gather in forward", compared(gathering, ignore=[])


def end_without_side_group():
    """A bad id on the last rank in step 2, where there is no vote."""
    data = kit.rows(16 * SIZE, 8, 8)
    data[4 * (SIZE + LAST)]["input_ids"][2] = 999
    built = kit.trainer(FOLDER / "ending", data=data, args={"ddp_find_unused_parameters": False})
    built._get_train_sampler = torch.utils.data.SequentialSampler
    with new_side_group(), no_interface():
        try:
            kit.train(built)
        finally:
            (FOLDER / f"updates{RANK}").write_text(str(built.state.global_step))


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(500, exit=True)
    if SIZE > 2:  # As between nodes, every link is gloo's.
        side_group.sys = SimpleNamespace(platform="darwin")
    group.ARRIVAL_TIMEOUT_SECONDS = side_group.SETUP_SECONDS = 120  # The machine may be busy.
    results = {}
    for cases in (side_groups, late_ranks, single_rank_paths, bugs, some_guards, frozen, cut_rows):
        for name, result in cases():
            results[name] = result
            (FOLDER / f"rank{RANK}.json").write_text(json.dumps(results))
    os.write(2, b"THE ENDING\n" if RANK == 0 else b"")
    end_without_side_group()
