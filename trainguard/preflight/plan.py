"""The plan of a checked job: its parameters, steps and tokens, and whether its memory fits the device."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

from trainguard.compat import models, trl_rollouts
from trainguard.compat.transformers_.real_run import real_run
from trainguard.engine.reporter import Reporter
from trainguard.facts.memory import Deployment, MemoryNeed
from trainguard.isolation.dry_run import Unavailable
from trainguard.memory.sharding import on_one_device
from trainguard.memory.step import Job, count
from trainguard.memory.ways_out import WaysOut
from trainguard.memory.weights import parameter_counts
from trainguard.preflight import deployment as deployments
from trainguard.preflight.scan.splits import WorstBatches
from trainguard.report_data import Plan

GIB = 1 << 30
CONTEXT, ALLOCATOR = 3 * GIB // 4, 0.1
"""What CUDA takes for itself, and the share that the caching allocator reserves beyond what it has handed out."""
_OF_THE_CONFIG = {"quantization_config": "quantization_config", "attn_implementation": "_attn_implementation"}


def begin_plan(reporter: Reporter, model: Any, *, on_gpu: bool = True) -> Plan:
    data = reporter.report._data
    data.plan = plan = Plan(*parameter_counts(models.unwrapped(model)), reporter.setup.hyperparameters.steps)
    size = data.gpu_memory or (data.visible_gpu_memory if on_gpu else None)
    plan.device_bytes = int(size * GIB) if size else None
    reporter.not_applicable("the memory of the device is not known; --gpu-memory gives it", MemoryNeed)
    return plan


def make_plan(reporter: Reporter, trainer: Any, worst: WorstBatches) -> None:
    deployment = _deployment(trainer)
    plan = begin_plan(reporter, trainer.model, on_gpu=deployment.on_gpu)
    plan.steps = real_run(trainer).steps or plan.steps
    plan.tokens = _tokens(reporter, trainer, plan.steps, deployment.processes or 1)
    try:
        if not reporter.wants(MemoryNeed):
            raise Unavailable("memory-would-not-fit is ignored")
        if reason := deployment.unknown or ("" if "train" in worst else "no training batch was made"):
            raise Unavailable(reason)
        job = _job(reporter, trainer, deployment, worst, plan.steps)
        first = count(job)
    except Unavailable as error:
        leave_uncounted(reporter, str(error))
        return
    plan.memory = memory = on_one_device(first, deployment)
    plan.device, plan.uncounted = _device(deployment), deployment.uncounted
    if plan.device_bytes is None:
        return
    if deployment.stage and deployment.processes is None:
        reporter.skip("the job is sharded over processes whose number is not known; give its launch config", MemoryNeed)
        return
    room = plan.device_bytes
    if deployment.on_gpu:
        room = int((room - min(CONTEXT, room // 10)) / (1 + ALLOCATOR))
    need = MemoryNeed(memory, plan.device_bytes, room)
    if memory.peak > room:
        can_fuse_loss = (
            reporter.setup.model.causal and reporter.setup.model.stock and not trl_rollouts.has_chunked_loss(trainer)
        )
        ways = WaysOut(job, first, room, parameters=plan.parameters, can_fuse_loss=can_fuse_loss)
        if trainer.args.auto_find_batch_size and ways.largest_batch():
            reporter.checked(MemoryNeed)
            return
        need = replace(need, ways=ways.find())
    reporter.emit(need)


def leave_uncounted(reporter: Reporter, reason: str) -> None:
    plan = reporter.report._data.plan
    assert plan is not None
    plan.device = reason
    if plan.device_bytes is not None:
        reporter.skip(f"the memory could not be counted: {reason}", MemoryNeed)


def _deployment(trainer: Any) -> Deployment:
    if (known := real_run(trainer).deployment) is not None:
        return known
    args, config = trainer.args, getattr(trainer.model, "config", None)
    loading = {key: getattr(config, name, None) for key, name in _OF_THE_CONFIG.items()}
    deployment = deployments.of_values(vars(args) | loading | dict(real_run(trainer).given))
    return replace(deployment, processes=args.world_size if args.world_size > 1 else None)


def _job(reporter: Reporter, trainer: Any, deployment: Deployment, worst: WorstBatches, steps: int | None) -> Job:
    args, summary = trainer.args, reporter.report._summary
    job = Job(trainer, deployment, worst["train"], args.per_device_train_batch_size, args.gradient_accumulation_steps)
    held_out = [name for name in worst if name != "train"] if args.eval_strategy != "no" or args.do_eval else []
    if held_out:
        name = max(held_out, key=lambda each: summary[each].get("lengths", {}).get("max", 0))
        rows = summary[name]["rows"]
        job = replace(job, evaluation=worst[name], rows_at_once=args.per_device_eval_batch_size, evaluated_rows=rows)
    return replace(job, has_later_steps=steps != 1)


def _tokens(reporter: Reporter, trainer: Any, steps: int | None, processes: int) -> int | None:
    """Without padding. What a policy will generate is not known."""
    figures, args = reporter.report._summary.get("train", {}), trainer.args
    if not (steps and figures.get("tokens")) or reporter.setup.generates:
        return None
    rows = steps * args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
    if args.max_steps <= 0 and isinstance(trainer.train_dataset, Sized):
        rows = min(rows, len(trainer.train_dataset) * args.num_train_epochs)
    return round(rows * figures["tokens"] / figures["rows"])


def _device(deployment: Deployment) -> str:
    kind, processes = "GPU" if deployment.on_gpu else "CPU process", deployment.processes or 1
    if processes == 1 and not deployment.sharding:
        return f"on one {kind}"
    strategy = {"DeepSpeed": f"ZeRO-{deployment.stage}", "FSDP": "FSDP", None: "DDP"}[deployment.sharding]
    return f"on one {kind} of {processes} under {strategy}"
