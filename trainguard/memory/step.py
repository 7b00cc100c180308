"""Runs one optimizer step and one evaluation batch of a trainer on counted tensors, in a dry run.

The step is a later one, so the optimizer has its state and accumulated gradients exist. Under GRPO every completion
runs to its limit, and the generation cache counts. A router is assumed to spread its tokens evenly. Unless the run is
sharded, weights that the loss does not reach get no gradients or optimizer state.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from trainguard.checks.run.facts.memory import Deployment, LoadOptions
from trainguard.compat import models, plain_layers, trl_chunked_loss, trl_rollouts
from trainguard.compat.patcher import Patcher
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.torch_.gpu_operators import hide_cuda
from trainguard.compat.torch_.tensors import tensors_in, tree_map_only
from trainguard.compat.transformers_ import first_step, placing
from trainguard.compat.transformers_.trainer import count_of_labels, has_trl_loss, prepare_for_dry_run
from trainguard.isolation.dry_run import DryRun, user_code
from trainguard.memory import kernels, weights
from trainguard.memory.counting import Counting, allocate_next_to, empty
from trainguard.memory.fit import Counts
from trainguard.memory.ledger import HOST, Ledger
from trainguard.memory.optimizer import CountedOptimizer
from trainguard.memory.placement import STRATEGIES, Placement
from trainguard.memory.sharding import Count


@dataclass(frozen=True)
class MemoryJob:
    trainer: Any
    deployment: Deployment
    batch: Callable[[int], Any]
    """Builds the largest training batch with the given number of rows."""
    rows: int
    accumulation: int
    evaluation: Callable[[int], Any] | None = None
    """The same for evaluation, if the run has one."""
    rows_at_once: int = 0
    evaluated_rows: int = 0
    has_later_steps: bool = True
    """The first step begins without the optimizer's state."""
    with_lora: bool = False

    def loading(self, model: nn.Module) -> LoadOptions:
        """With the `device_map` that TRL chooses."""
        options = self.deployment.loading or placing.loading_of(model)
        if options.by_trl and options.device_map is None and self.deployment.may_spread:
            return replace(options, device_map="auto", is_default=True) if placing.trl_spreads_by_default() else options
        return options

    @property
    def is_data_parallel(self) -> bool:
        """Trainer wraps a model that is on one of several GPUs in `nn.DataParallel`, and takes its hub kernels out."""
        given, deployment = self.loading(self.trainer.model).device_map, self.deployment
        is_spread = len(set(map(str, given.values()))) > 1 if isinstance(given, dict) else given in STRATEGIES
        return deployment.is_one_gpu_process and len(deployment.gpus) > 1 and not (is_spread or deployment.bits)


def count(job: MemoryJob) -> Counts:
    """Raises `Unavailable` if the step needs real values or a custom kernel."""
    return DryRun().run(lambda: _Step(job).count())


class _Step:
    def __init__(self, job: MemoryJob) -> None:
        self._job, self._trainer, self._deployment = job, job.trainer, job.deployment
        self._ledger = Ledger(on_gpu=job.deployment.on_gpu)
        self._shards = job.deployment.sharding == "DeepSpeed" or bool(job.deployment.stage)
        self._half = getattr(torch, job.deployment.autocast) if job.deployment.autocast else None
        self._others = [
            each
            for each in (
                *map(vars(job.trainer).get, ("ref_model", "teacher_model")),
                *vars(job.trainer).get("reward_funcs", ()),
            )
            if isinstance(each, nn.Module) and each is not job.trainer.model
        ]
        self._loading = {model: job.loading(model) for model in (job.trainer.model, *self._others)}
        self._is_data_parallel = job.is_data_parallel
        self._placements: dict[nn.Module, Placement] = {}
        self._hub_layers: set[str] = set()

    def count(self) -> Counts:
        job, ledger = self._job, self._ledger
        prepare_for_dry_run(self._trainer, patcher := Patcher())
        hide_cuda(patcher)  # An optimizer would ask for CUDA's stream.
        for model in self._loading:
            plain_layers.remove_device_code(model)
        batch, evaluated = job.batch(job.rows), job.evaluation and job.evaluation(job.rows_at_once)
        largest = max((each.numel() for each in tensors_in([batch, evaluated])), default=0)
        with user_code(), Counting(ledger, largest):
            optimizer, stored = self._prepare()
            trained = [each for each in self._trainer.model.parameters() if each.requires_grad]
            began = ledger.now
            gradients = self._train(batch, optimizer, trained)
            in_training, began_evaluation = ledger.peaks(began), ledger.now
            kept = 0 if evaluated is None else self._evaluate(evaluated)
        held, state = self._weights(), weights.blocks(optimizer.state())
        outside, *layers = weights.units(self._trainer.model)
        layer = max(layers, key=self._size, default=[])
        gathered = sum(map(self._size, (outside, layer, layer, [p for p in (*outside, *layer) if p.requires_grad])))
        config = models.call_getter(getattr(self._trainer.model, "config", None), "get_text_config")
        in_evaluation, passing = ledger.peaks(began_evaluation), ledger.peaks(began, held | stored | gradients | state)
        sizes, of_gradients, of_state = map(ledger.by_device, (held, gradients, state))
        by_gpu = {
            gpu: Count(
                peak=max(in_training[gpu], in_evaluation[gpu]),
                weights=sizes[gpu],
                gradients=of_gradients[gpu],
                optimizer=of_state[gpu],
                passing=passing[gpu],
                trained_elements=sum(each.numel() for each in trained),
                stored_weights=ledger.total(stored),
                gathered=gathered,
                width=getattr(config, "hidden_size", 0),
                batch=_describe_batch(evaluated, "an evaluation")
                if in_evaluation[gpu] > in_training[gpu]
                else _describe_batch(batch, "a"),
                kept_outputs=kept if gpu == 0 else 0,
            )
            for gpu in sorted({0, *sizes} - {HOST})
        }
        return Counts(
            by_gpu,
            paged=optimizer.paged,
            offloaded=sizes[HOST],
            untrained=self._placements[self._trainer.model].untrained,
            cannot_offload=any(each.cannot_offload for each in self._placements.values()),
            hub_layers=tuple(sorted(self._hub_layers)),
        )

    def _size(self, tensors: Any) -> int:
        return self._ledger.total(weights.blocks(tensors))

    def _weights(self) -> set[int]:
        every = (self._trainer.model, *self._others)
        return weights.blocks(each for model in every for each in (*model.parameters(), *model.buffers()))

    def _prepare(self) -> tuple[CountedOptimizer, set[int]]:
        """Sets up the start of a step. Also returns the blocks of the weights before any is cast for the pass."""
        trainer, deployment = self._trainer, self._deployment
        if deployment.stored_reference:
            self._others = [each for each in self._others if each is not trainer.ref_model]
        originals = {name: id(each) for name, each in trainer.model.named_parameters()}
        for model in (trainer.model, *self._others):
            self._load(model if model is trainer.model else model.requires_grad_(False))
        replaced = {originals[name]: each for name, each in trainer.model.named_parameters() if name in originals}
        optimizer = CountedOptimizer(trainer, replaced, on_gpu=deployment.on_gpu)
        replaced.clear()
        if self._job.has_later_steps or self._shards:
            self._fill_gradients()
            optimizer.step()
            trainer.model.zero_grad()
        stored = self._weights()
        for model in (trainer.model, *self._others):
            if self._shards and self._half:
                weights.count_weights(model, self._half)
            self._use_kernels(model)
        if deployment.on_gpu:
            kernels.use_gpu_operators(Patcher(), triton=deployment.has_triton)
        trl_chunked_loss.shorten_loops()
        first_step.enable_checkpointing(trainer, always=deployment.checkpointing)
        first_step.begin(trainer, lambda error: True)
        trainer.current_gradient_accumulation_steps = self._job.accumulation
        return optimizer, stored

    def _load(self, model: nn.Module) -> None:
        """Gives it counted weights, in the dtypes and on the devices of the job."""
        deployment, is_adapted = self._deployment, any(adapter_configs(model))
        weights.count_weights(model)
        if deployment.in_bfloat16:
            weights.count_weights(model, torch.bfloat16, lambda each: not (is_adapted and each.requires_grad))
        if self._job.with_lora and model is self._trainer.model:
            self._add_lora()
        weights.quantise(model, deployment)
        master = torch.float32 if deployment.sharding == "DeepSpeed" or (self._shards and self._half) else None
        adapters = self._half if deployment.bits and has_trl_loss(self._trainer) else None  # TRL casts them for QLoRA.
        if dtype := master or adapters:
            weights.count_weights(model, dtype, _is_trained)
        self._ledger.device = 0
        self._placements[model] = Placement(model, self._loading[model], deployment)

    def _add_lora(self) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        model, self._trainer.optimizer = self._trainer.model, None
        inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model)
        weights.count_weights(model, torch.float32, _is_trained)

    def _use_kernels(self, model: Any) -> None:
        deployment, base = self._deployment, models.without_adapters(model)
        if deployment.on_gpu and placing.has_hub_kernels(self._loading[model]) and not self._is_data_parallel:
            self._hub_layers |= kernels.use_hub_kernels(model)
        if deployment.flash_attention:
            kernels.use_flash_attention(base)
        if deployment.liger and hasattr(base, "get_output_embeddings"):
            self._trainer.args.use_liger_kernel = True
            kernels.use_liger(base)
        self._placements[model].add_moves()
        if self._half and deployment.sharding != "DeepSpeed":  # As accelerate prepares a model.
            model.forward = convert_outputs_to_fp32(torch.autocast("cpu", self._half)(model.forward))

    def _fill_gradients(self) -> None:
        for parameter in self._trainer.model.parameters():
            if parameter.requires_grad:
                allocate_next_to(parameter)
                parameter.grad = empty(parameter.shape, parameter.dtype)

    def _on_device(self, batch: Any) -> Any:
        """A copy that is counted."""
        self._ledger.device = 0
        return tree_map_only(Tensor, _copy, dict(batch) if isinstance(batch, Mapping) else batch)

    def _train(self, batch: Any, optimizer: CountedOptimizer, trained: list[nn.Parameter]) -> set[int]:
        """The last pass of the step, and its update. Returns the blocks of the gradients."""
        trainer, job = self._trainer, self._job
        if trl_rollouts.generates(trainer):
            self._generate(batch)
        if job.accumulation > 1:
            self._fill_gradients()
        inputs = self._on_device(batch)
        waiting = empty((self._size(tensors_in(inputs)) * (job.accumulation - 1),), torch.uint8)  # noqa: F841
        if self._deployment.stored_reference:
            trl_rollouts.store_reference(trainer, inputs)
        reached: set[Tensor] = set()
        for each in trained:
            each.register_post_accumulate_grad_hook(reached.add)
        if trl_rollouts.generates(trainer):
            trainer.compute_loss(trainer.model.train(), inputs).backward()
        else:
            trainer.training_step(trainer.model, inputs, count_of_labels(trainer, inputs))
        if not self._shards:
            self._leave_out(weights.unused(trainer.model, reached), optimizer)
        gradients = weights.blocks(each.grad for each in trained)
        if not self._shards:
            if trainer.args.max_grad_norm:
                nn.utils.clip_grad_norm_(trained, trainer.args.max_grad_norm)
            optimizer.step()
        trainer.model.zero_grad()
        return gradients

    def _leave_out(self, unused: list[nn.Parameter], optimizer: CountedOptimizer) -> None:
        """A weight that the loss does not reach never gets a gradient, nor a state in the optimizer."""
        self._ledger.cancel(weights.blocks([*optimizer.state(unused), *(each.grad for each in unused)]))
        for each in unused:
            each.grad = None

    @torch.no_grad()
    def _generate(self, batch: Mapping[str, Any]) -> None:
        """The prompts fill the KV cache, which then grows by the length of the completions."""
        if "vLLM" in self._deployment.uncounted:
            return
        (rows, length), limit = batch["prompt_ids"].shape, batch["completion_ids"].shape[1]
        rounds = (self._trainer.args.steps_per_generation or 1) * self._trainer.args.per_device_train_batch_size
        ids, before = batch["prompt_ids"][:1].expand(max(rounds, rows), length), self._ledger.held()
        cache = self._trainer.model.eval()(input_ids=ids, use_cache=True, logits_to_keep=1).get("past_key_values")
        for device, size in (self._ledger.held() - before).items():
            self._ledger.device = device
            empty((size * limit // length,), torch.uint8)
        del cache

    def _evaluate(self, batch: Any) -> int:
        """Returns the most bytes of outputs that stay on the device for `compute_metrics`."""
        trainer, args = self._trainer, self._trainer.args
        keeps = trainer.compute_metrics is not None and not (
            args.prediction_loss_only or vars(args).get("predict_with_generate")
        )
        _, outputs, labels = trainer.prediction_step(trainer.model.eval(), self._on_device(batch), not keeps)
        if outputs is not None and trainer.preprocess_logits_for_metrics is not None:
            outputs = trainer.preprocess_logits_for_metrics(outputs, labels)
        batches = 1 if args.batch_eval_metrics else ceil(self._job.evaluated_rows / self._job.rows_at_once)
        if self._deployment.on_gpu and args.eval_accumulation_steps:
            batches = min(batches, args.eval_accumulation_steps * (self._deployment.processes or 1))
        size = sum(each.numel() * each.element_size() for each in tensors_in([outputs, labels]))
        copies = 2 if args.eval_do_concat_batches and batches > 1 else 1
        self._ledger.device = 0
        empty((size * (copies * batches - 1),), torch.uint8)
        return size * batches if batches > 1 else 0


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_cpu else empty(tensor.shape, tensor.dtype)


def _describe_batch(batch: Any, article: str) -> str:
    if isinstance(batch, Mapping) and "completion_ids" in batch and "prompt_ids" in batch:
        rows, length = batch["prompt_ids"].shape
        return f"{article} batch of {rows:,} x {length + batch['completion_ids'].shape[1]:,}"
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    largest = ids if isinstance(ids, Tensor) else max(tensors_in(batch), key=Tensor.numel)
    return f"{article} batch of {' x '.join(f'{size:,}' for size in largest.shape)}"
