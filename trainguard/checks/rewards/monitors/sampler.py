"""Compares the log probabilities of a separate sampler (vLLM or a `rollout_func`) with those of the policy."""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.rewards.facts import SamplerGap
from trainguard.compat import trl_rollouts
from trainguard.core.facts.batch import Batch
from trainguard.inspection.missing_hooks import logged


class SamplerMonitor(Monitor):
    """With vLLM, the trainer logs the difference. For another sampler it costs one device read per round."""

    facts = (SamplerGap,)
    live_only = "completions are generated only during training"

    def prepare(self) -> None:
        trainer = self.trainer
        self._has_sampler = getattr(trainer, "use_vllm", False) or getattr(trainer, "rollout_func", None) is not None
        self._is_new_round = False
        self._inputs: Mapping[str, Any] | None = None

    def start(self) -> None:
        if self._has_sampler:
            trl_rollouts.wrap_sampling(
                self.trainer,
                self.patcher,
                generate=self.contained(self._generate),
                prepare_inputs=self.contained(self._prepare_inputs),
                log_probabilities=self.contained(self._log_probabilities),
            )

    def loss(self, loss: Any, batch: Batch) -> Any:
        if self._is_new_round and self._trainer_logs_gap():
            gap = logged(self.reporter, self.trainer, "sampling/sampling_logp_difference/mean")
            if gap is not None:
                self.emit(SamplerGap(gap))
        self._is_new_round, self._inputs = False, None
        return None if self._has_sampler else DONE

    def _trainer_logs_gap(self) -> bool:
        return bool(self.trainer.use_vllm and getattr(self.trainer, "vllm_importance_sampling_correction", False))

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_new_round = self.reporter.split == "train"
        return original(*args, **kwargs)

    def _prepare_inputs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        must_measure = self._is_new_round and not self._trainer_logs_gap()
        if must_measure and isinstance(inputs, Mapping) and "sampling_per_token_logps" in inputs:
            self._inputs = inputs
        return inputs

    def _log_probabilities(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (inputs := self._inputs) is not None:
            self._inputs, sampled = None, inputs["sampling_per_token_logps"]
            counted = (inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0) & (sampled < 0)
            distances = (result[0].detach() - sampled).abs().where(counted, 0)
            if isfinite(gap := (distances.sum() / counted.sum()).item()):
                self.emit(SamplerGap(gap))
        return result
