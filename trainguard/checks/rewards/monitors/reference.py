"""Observes how a policy stands to its reference and to its sampler, from figures that the trainer computes anyway."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import isfinite
from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.rewards.facts import ChosenLikelihood, Reference, SamplerGap
from trainguard.checks.rewards.readers.reference import can_compare, is_noisy, read_reference
from trainguard.compat import trl_rollouts
from trainguard.compat.optimizers import innermost
from trainguard.compat.trl_rollouts import latest_metric
from trainguard.core.facts.batch import Batch
from trainguard.inspection.missing_hooks import logged
from trainguard.inspection.supervision import trained_tokens

JUDGED_BATCHES, FEWEST_BATCHES = 8, 4
_ANSWERS = ("completion_mask", "chosen_attention_mask", "completion_labels", "labels")
_FIGURES = ("rewards", "logps")


class ReferenceMonitor(Monitor):
    facts = (Reference, ChosenLikelihood)

    def prepare(self) -> None:
        trainer = self.trainer
        self._beta = (getattr(trainer, "beta", None) or 0) if hasattr(trainer, "ref_model") else 0
        self._reference: Reference | None = None
        self._has_reference, self._tokens, self._answers = False, 0, 0
        self._is_unpaired = hasattr(trainer, "desirable_weight")
        self._figures: list[tuple[float, float]] = []
        self.reporter.not_applicable("the loss uses no reference model, or the policy has been trained", Reference)
        self.reporter.not_applicable("no preference loss measures chosen answers against a reference", ChosenLikelihood)

    def read_weights(self) -> Reference | None:
        return read_reference(self.trainer) if self._beta else None

    def preflight(self) -> None:
        if not self._beta or self._has_trained():
            return
        reference = self.reading
        if reference.shared or can_compare(self.trainer):
            self.emit(reference)
        else:
            self.reporter.leave_to_run("only the run has the reference's log probabilities", Reference)
        if not self.setup.generates:
            self.reporter.leave_to_run("only the run shows what it learns", ChosenLikelihood)

    def start(self) -> None:
        if self._beta and not self._has_trained():
            self._reference = read_reference(self.trainer)

    def _has_trained(self) -> bool:
        """An optimizer with a state has trained the policy before, in an earlier call of `train`."""
        return bool(self.trainer.state.global_step or getattr(innermost(self.run.optimizer), "state", None))

    def sample(self, batch: Batch) -> Any:
        """Counts the tokens of the answers."""
        for key in _ANSWERS if self._beta else ():
            if key in batch.values and (marks := trained_tokens(batch, key)) is not None:
                marks = marks[: len(batch.rows)] if len(marks) == 2 * len(batch.rows) else marks  # Chosen come first.
                self._tokens, self._answers = self._tokens + int(marks.sum()), self._answers + len(marks)
                return None
        return DONE

    def loss(self, loss: Any, batch: Batch) -> Any:
        if not self._beta:
            return DONE
        chosen = None if self.setup.generates else self._chosen()
        if (reference := self._reference) is not None:
            self._reference = None
            if (gap := self._gap(chosen)) is not None or reference.kind == "model":
                self.emit(replace(reference, gap=None if is_noisy(self.trainer) else gap))
        if chosen is not None and self._tokens:
            self._figures.append(chosen)
            if len(self._figures) == JUDGED_BATCHES:
                self.end()
        return DONE if self.setup.generates else None

    def end(self) -> None:
        figures, self._figures = self._figures, []
        if len(figures) >= FEWEST_BATCHES:
            policy, reference = (sum(each) / len(figures) for each in zip(*figures, strict=True))
            self.emit(ChosenLikelihood(policy, reference, self._tokens / self._answers, len(figures)))
        elif figures:
            self.reporter.checked(ChosenLikelihood)

    def _chosen(self, side: str = "chosen") -> tuple[float, float] | None:
        """Their mean log probability under the policy and the reference. A reward is beta times the difference."""
        other = "rejected" if side == "chosen" else "chosen"
        has_side = any(latest_metric(self.trainer, f"{name}/{side}") is not None for name in _FIGURES)
        if not has_side and self._is_unpaired and latest_metric(self.trainer, f"rewards/{other}") is not None:
            return None
        reward, policy = (logged(self.reporter, self.trainer, f"{name}/{side}") for name in _FIGURES)
        if reward is None or policy is None or not isfinite(reward + policy):
            return None
        reference = policy - reward / self._beta
        self._has_reference |= reference < 0.02 * policy  # A loss without one leaves 0, to the precision of bfloat16.
        return (policy, reference) if self._has_reference else None

    def _gap(self, chosen: tuple[float, float] | None) -> float | None:
        if self.setup.generates:
            return None if (kl := logged(self.reporter, self.trainer, "kl")) is None else abs(kl)
        side = chosen or self._chosen("rejected")  # An unpaired batch may have only those.
        return abs(side[0] - side[1]) * self._answers / self._tokens if side and self._tokens else None


class SamplerMonitor(Monitor):
    """With vLLM the trainer measures the gap. For another sampler it costs one read from the device a round."""

    facts = (SamplerGap,)

    def prepare(self) -> None:
        trainer = self.trainer
        self._samples_apart = getattr(trainer, "use_vllm", False) or getattr(trainer, "rollout_func", None) is not None
        self._is_new = False
        self._inputs: Mapping[str, Any] | None = None
        self.reporter.not_applicable("no sampler gives log probabilities of its own", SamplerGap)

    def preflight(self) -> None:
        if trl_rollouts.has_rewards(self.trainer):  # A check switches vLLM off.
            self.reporter.leave_to_run("only the run generates completions", SamplerGap)

    def start(self) -> None:
        if self._samples_apart and trl_rollouts.has_rewards(self.trainer):
            self.patcher.wrap(self.trainer, trl_rollouts.GENERATION, self.contained(self._generation))
            self.patcher.wrap(self.trainer, "_prepare_inputs", self.contained(self._prepared))
            self.patcher.wrap(self.trainer, trl_rollouts.LOG_PROBABILITIES, self.contained(self._measured))

    def loss(self, loss: Any, batch: Batch) -> Any:
        if self._is_new and self._trainer_measures():
            gap = logged(self.reporter, self.trainer, "sampling/sampling_logp_difference/mean")
            if gap is not None:
                self.emit(SamplerGap(gap))
        self._is_new, self._inputs = False, None
        return None if self._samples_apart else DONE

    def _trainer_measures(self) -> bool:
        return bool(self.trainer.use_vllm and getattr(self.trainer, "vllm_importance_sampling_correction", False))

    def _generation(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_new = self.reporter.split == "train"
        return original(*args, **kwargs)

    def _prepared(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs, is_measured = original(*args, **kwargs), self._trainer_measures()
        if self._is_new and not is_measured and isinstance(inputs, Mapping) and "sampling_per_token_logps" in inputs:
            self._inputs = inputs
        return inputs

    def _measured(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (inputs := self._inputs) is not None:
            self._inputs, sampled = None, inputs["sampling_per_token_logps"]
            counted = (inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0) & (sampled < 0)
            distances = (result[0].detach() - sampled).abs().where(counted, 0)
            if isfinite(gap := (distances.sum() / counted.sum()).item()):
                self.emit(SamplerGap(gap))
        return result
