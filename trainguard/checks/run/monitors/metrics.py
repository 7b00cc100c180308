"""Tries `compute_metrics` in a dry run, and measures what the evaluation will generate and keep in memory."""

from functools import partial
from math import ceil
from statistics import fmean
from typing import Any

import psutil
import torch

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.run.facts.evaluation import (
    GenerationLength,
    KeptOutputs,
    MetricsFailure,
    MetricsReturned,
)
from trainguard.checks.run.readers.metrics_trial import try_metrics
from trainguard.compat.optimizers import local
from trainguard.compat.transformers_ import evaluating
from trainguard.compat.transformers_.real_run import real_run
from trainguard.isolation.dry_run import Unavailable
from trainguard.probes.free_memory import free_bytes


class MetricsMonitor(Monitor):
    facts = (MetricsFailure, MetricsReturned, KeptOutputs, GenerationLength)

    _on_device: tuple[int, bool, str] | None = None
    """The most bytes of outputs that stay on the accelerator, whether they are concatenated there, and their split."""

    def before_update(self) -> Any:
        """Runs after `EvaluationMonitor`, which reports a batch that cannot be built or run."""
        trainer = self.trainer
        if trainer is None or trainer.compute_metrics is None or trainer.eval_dataset is None:
            return DONE
        args, data = trainer.args, trainer.eval_dataset
        if args.prediction_loss_only or args.batch_eval_metrics or evaluating.is_declared(trainer.compute_metrics):
            return DONE
        if self.run.evaluation_fails:
            if evaluating.generates(trainer):
                self.skip("the first evaluation fails before it generates", GenerationLength)
            return DONE
        split, dataset = next(((f"eval_{k}", v) for k, v in data.items())) if isinstance(data, dict) else ("eval", data)
        try:
            self._try(split, dataset)
        except Unavailable as reason:
            lost = (MetricsFailure, GenerationLength) if evaluating.generates(trainer) else (MetricsFailure,)
            self.skip(f"compute_metrics cannot be tried ({reason})", *lost)
        return DONE

    preflight = before_update

    def after_update(self) -> Any:
        """By now the optimizer has its state."""
        self._judge_device()
        return DONE

    def _try(self, split: str, dataset: Any) -> None:
        trainer, dry_run = self.trainer, self.run.dry_run
        if not evaluating.can_dry_run(trainer, dataset):
            raise Unavailable("the trainer has custom evaluation code, or reads a stream")
        trial = dry_run.run(partial(try_metrics, dataset), *dry_run.for_unseen_batches)
        if trial.targets:
            self.emit(GenerationLength(evaluating.default_length(trainer), trial.targets), split)
        if trial.kept_bytes:
            self._judge_outputs(trial.kept_bytes, split, len(dataset))
        if trial.failure is not None:
            self.emit(trial.failure, split)
        elif trial.untried is not None:
            self.skip(trial.untried, MetricsFailure)
        elif trial.names is not None and split == "eval" and not evaluating.may_add_metrics(trainer):
            self.emit(MetricsReturned(trial.names, trainer.args.metric_for_best_model, trial.location))

    def _judge_outputs(self, sizes: tuple[int, ...], split: str, rows: int) -> None:
        """They stay on the device until `eval_accumulation_steps` or the last batch moves them to the host.

        In preflight, the memory plan compares them with the device, because only it knows what else will be there.
        """
        args = self.trainer.args
        batches = ceil(rows / (args.eval_batch_size * args.world_size))
        at_once, joins = min(args.eval_accumulation_steps or batches, batches), args.eval_do_concat_batches
        size = max(sizes) if joins else int(fmean(sizes))  # Concatenation pads all rows to the longest.
        on_cpu = real_run(self.trainer).given.get("use_cpu", args.device.type == "cpu")
        is_joined = joins and batches > (1 if on_cpu else at_once)
        self.emit(KeptOutputs(size, psutil.virtual_memory().total, is_joined=is_joined), split)
        if self.live and not on_cpu:
            self._on_device = size * at_once // batches, joins and at_once > 1, split
            self._judge_device()

    def _judge_device(self) -> None:
        """The gradients count as free memory, because they are freed before an evaluation."""
        if self._on_device is None or not self.wants(KeptOutputs):
            return
        (size, is_joined, split), device = self._on_device, self.trainer.args.device
        if (free := free_bytes(device)) is not None:
            gradients = (each.grad for each in self.trainer.model.parameters() if isinstance(each.grad, torch.Tensor))
            free += sum(each.nbytes for each in map(local, gradients) if each.device == device)
            self.emit(KeptOutputs(size, free, on_device=True, is_joined=is_joined), split)
