"""The plan of a checked job: its parameters, steps and tokens, and whether its memory fits the device."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from trainguard.checks.run.facts.evaluation import KeptOutputs
from trainguard.checks.run.facts.memory import Deployment, MemoryNeed
from trainguard.compat import models, trl_rollouts
from trainguard.compat.transformers_.real_run import real_run
from trainguard.core.report_data import Plan
from trainguard.core.wording import in_bytes
from trainguard.engine.reporter import Reporter
from trainguard.isolation.dry_run import Unavailable
from trainguard.memory import gpus
from trainguard.memory.fit import Counts, Fit, fits
from trainguard.memory.kernels import FUSED_HUB_LAYERS
from trainguard.memory.placement import STRATEGIES
from trainguard.memory.step import MemoryJob, count
from trainguard.memory.suggestions import Suggestions
from trainguard.memory.weights import parameter_counts
from trainguard.preflight.deployment import of_trainer
from trainguard.preflight.scan.splits import WorstBatches
from trainguard.render.text import counted


def begin_plan(reporter: Reporter, model: Any, deployment: Deployment | None = None) -> Plan:
    plan = Plan(*parameter_counts(models.unwrapped(model)), reporter.setup.hyperparameters.steps)
    plan.device_bytes = next(iter((deployment or _with_gpus(reporter, Deployment())).gpus), None)
    plan.on_gpu = deployment is None or deployment.on_gpu
    reporter.report._data.plan = plan
    unknown = "the GPU's memory size is unknown; use `trainguard check --gpu-memory GIB ...`"
    reporter.not_applicable(unknown if plan.on_gpu else "the job runs on the CPU", MemoryNeed)
    return plan


def make_plan(reporter: Reporter, trainer: Any, worst: WorstBatches) -> None:
    run = real_run(trainer)
    deployment = _with_gpus(reporter, run.deployment or of_trainer(trainer, run.given))
    plan = begin_plan(reporter, trainer.model, deployment)
    plan.steps = run.steps or plan.steps
    plan.tokens = _tokens(reporter, trainer, plan.steps, deployment.processes or 1)
    if not reporter.wants(MemoryNeed):
        return
    try:
        if reason := deployment.unknown or ("" if "train" in worst else "no training batch was built"):
            raise Unavailable(reason)
        job = _job(reporter, trainer, deployment, worst, plan.steps)
        counts = count(job)
    except Unavailable as error:
        leave_uncounted(reporter, str(error))
        return
    fit = fits(counts, deployment)[0]
    plan.memory, plan.device_bytes, plan.device = fit.memory, fit.size or None, _device(deployment, counts, fit)
    plan.uncounted = deployment.uncounted + ("what offloading activations saves",) * deployment.offloads_activations
    plan.assumed = tuple(_assumptions(job, counts))
    if not fit.size:
        return
    if deployment.stage and deployment.processes is None:
        reporter.skip("the job is sharded over an unknown number of processes; pass --accelerate-config", MemoryNeed)
    elif deployment.offloads_activations and fit.memory.state <= fit.room < fit.memory.peak:
        reporter.skip("the job fits only if offloading activations saves enough, which is not counted", MemoryNeed)
    else:
        plan.fits = fit.memory.peak <= fit.room and not counts.untrained
        _judge(reporter, job, counts, fit)


def _judge(reporter: Reporter, job: MemoryJob, counts: Counts, fit: Fit) -> None:
    trainer, model = job.trainer, reporter.setup.model
    place = f"GPU {fit.gpu}" if len(counts.by_gpu) > 1 else ""
    need = MemoryNeed(fit.memory, fit.size, fit.room, (), place, _has_unknown_gpus(job), counts.untrained)
    if fit.memory.peak > fit.room or counts.untrained:
        can_fuse_loss = model.causal and model.stock and not trl_rollouts.has_chunked_loss(trainer)
        ways = Suggestions(job, counts, can_fuse_loss=can_fuse_loss)
        if trainer.args.auto_find_batch_size and ways.largest_batch():
            reporter.checked(MemoryNeed)
            return
        need = replace(need, ways=ways.find())
    reporter.emit(need)
    for each in fits(counts, job.deployment) if job.deployment.on_gpu else ():
        free = each.size - each.memory.weights - each.memory.optimizer
        if each.count.kept_outputs and each.memory.state <= each.size:
            reporter.emit(KeptOutputs(each.count.kept_outputs, free, True, trainer.args.eval_do_concat_batches), "eval")


def leave_uncounted(reporter: Reporter, reason: str) -> None:
    plan = reporter.report._data.plan
    assert plan is not None
    plan.device = reason
    if plan.device_bytes is not None:
        reporter.skip(f"the memory could not be counted: {reason}", MemoryNeed)


def _with_gpus(reporter: Reporter, deployment: Deployment) -> Deployment:
    options = reporter.settings.options
    if not deployment.on_gpu:
        return replace(deployment, gpus=(int(options.gpu_memory * gpus.GIB),) if options.gpu_memory else ())
    machine = options.gpus or gpus.known_to_torch()
    sizes, is_known = gpus.visible(machine, options.gpu_memory, deployment.visible_devices)
    has_triton = not machine or find_spec("triton") is not None  # A machine without a GPU is not the one that trains.
    return replace(deployment, gpus=tuple(sizes), knows_gpus=is_known and bool(sizes), has_triton=has_triton)


def _is_spread(job: MemoryJob) -> bool:
    deployment, device_map = job.deployment, job.loading(job.trainer.model).device_map
    return deployment.is_one_gpu_process and isinstance(device_map, str) and device_map in STRATEGIES


def _has_unknown_gpus(job: MemoryJob) -> bool:
    """The job itself asks for all GPUs, and their number is unknown."""
    options = job.loading(job.trainer.model)
    return _is_spread(job) and not (job.deployment.knows_gpus or options.max_memory or options.is_default)


def _assumptions(job: MemoryJob, counts: Counts) -> Iterator[str]:
    deployment, options = job.deployment, job.loading(job.trainer.model)
    if _is_spread(job):
        words = f'device_map="{options.device_map}"' + ", TRL's default in one process," * options.is_default
        if options.max_memory:
            yield f"{words} stays within max_memory"
        elif deployment.knows_gpus:
            yield f"{words} finds {counted(len(deployment.gpus), 'free GPU')}"
        else:
            yield f"{words} finds one GPU (CUDA_VISIBLE_DEVICES can name more)"
    if job.is_data_parallel:
        yield f"one process runs nn.DataParallel on {len(deployment.gpus)} GPUs, without the outputs that it gathers"
    if counts.cannot_offload:
        yield "no layer is offloaded, as this job could not train it there"
    if counts.offloaded:
        yield f"{in_bytes(counts.offloaded)} of weights are offloaded to the CPU or to disk"
    if deployment.offloads_weights or deployment.offloads_optimizer:
        yield f"the host has room for what {deployment.sharding} offloads"
    if counts.paged:
        yield f"{in_bytes(counts.paged)} of optimizer state are paged to the host as the GPU fills"
    if counts.hub_layers:
        plain = ", ".join(name for name in counts.hub_layers if name not in FUSED_HUB_LAYERS)
        yield "hub kernels are on" + f", with {plain} counted as plain torch" * bool(plain)


def _job(reporter: Reporter, trainer: Any, deployment: Deployment, worst: WorstBatches, steps: int | None) -> MemoryJob:
    args, summary = trainer.args, reporter.report._summary
    job = MemoryJob(
        trainer, deployment, worst["train"], args.per_device_train_batch_size, args.gradient_accumulation_steps
    )
    held_out = [name for name in worst if name != "train"] if args.eval_strategy != "no" or args.do_eval else []
    if held_out:
        name = max(held_out, key=lambda each: summary[each].get("lengths", {}).get("max", 0))
        rows = summary[name]["rows"]
        job = replace(job, evaluation=worst[name], rows_at_once=args.per_device_eval_batch_size, evaluated_rows=rows)
    return replace(job, has_later_steps=steps != 1)


def _tokens(reporter: Reporter, trainer: Any, steps: int | None, processes: int) -> int | None:
    """The tokens of the whole run, without padding. Unknown for a trainer that generates."""
    figures, args = reporter.report._summary.get("train", {}), trainer.args
    if not (steps and figures.get("tokens")) or reporter.setup.generates:
        return None
    rows = steps * args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
    if args.max_steps <= 0 and isinstance(trainer.train_dataset, Sized):
        rows = min(rows, len(trainer.train_dataset) * args.num_train_epochs)
    return round(rows * figures["tokens"] / figures["rows"])


def _device(deployment: Deployment, counts: Counts, fit: Fit) -> str:
    if len(counts.by_gpu) > 1:
        return f"on GPU {fit.gpu}, the fullest of the {len(counts.by_gpu)} that device_map uses"
    kind, processes = "GPU" if deployment.on_gpu else "CPU process", deployment.processes or 1
    if processes == 1 and not deployment.sharding:
        return f"on one {kind}"
    strategy = {"DeepSpeed": f"ZeRO-{deployment.stage}", "FSDP": "FSDP", None: "DDP"}[deployment.sharding]
    return f"on one {kind} of {processes} under {strategy}"
