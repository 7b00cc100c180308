"""Compares a policy with its reference model, using metrics that the trainer computes anyway."""

from dataclasses import replace
from math import isfinite
from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.rewards.facts import ChosenLikelihood, Reference
from trainguard.checks.rewards.readers.reference import can_compare, is_noisy, read_reference
from trainguard.compat.optimizers import innermost
from trainguard.compat.trl_rollouts import latest_metric
from trainguard.core.facts.batch import Batch
from trainguard.inspection.missing_hooks import logged
from trainguard.inspection.supervision import trained_tokens

WINDOW_BATCHES, MIN_WINDOW_BATCHES = 8, 4
_ANSWER_COLUMNS = ("completion_mask", "chosen_attention_mask", "completion_labels", "labels")
_METRICS = ("rewards", "logps")


class ReferenceMonitor(Monitor):
    facts = (Reference, ChosenLikelihood)

    def prepare(self) -> None:
        trainer = self.trainer
        self._beta = (getattr(trainer, "beta", None) or 0) if hasattr(trainer, "ref_model") else 0
        self._reference: Reference | None = None
        self._has_reference, self._tokens, self._answers = False, 0, 0
        self._is_unpaired = hasattr(trainer, "desirable_weight")
        self._window: list[tuple[float, float]] = []

    def read_weights(self) -> Reference | None:
        return read_reference(self.trainer) if self._beta else None

    def preflight(self) -> None:
        if not self._beta or self._has_trained():
            return
        reference = self.reading
        if reference.shared or can_compare(self.trainer):
            self.emit(reference)
        else:
            self.reporter.leave_to_run("its log probabilities are computed only during training", Reference)
        if not self.setup.generates:
            self.reporter.leave_to_run(
                "the likelihood of the chosen answers changes only during training", ChosenLikelihood
            )

    def start(self) -> None:
        if self._beta and not self._has_trained():
            self._reference = read_reference(self.trainer)

    def _has_trained(self) -> bool:
        """Whether the run is resumed, or an earlier call of `train` has left the optimizer with a state."""
        return bool(self.trainer.state.global_step or getattr(innermost(self.run.optimizer), "state", None))

    def sample(self, batch: Batch) -> Any:
        """Counts the tokens of the answers."""
        for key in _ANSWER_COLUMNS if self._beta else ():
            if key in batch.values and (mask := trained_tokens(batch, key)) is not None:
                if len(mask) == 2 * len(batch.rows):  # The chosen answers come first.
                    mask = mask[: len(batch.rows)]
                self._tokens, self._answers = self._tokens + int(mask.sum()), self._answers + len(mask)
                return None
        return DONE

    def loss(self, loss: Any, batch: Batch) -> Any:
        if not self._beta:
            return DONE
        chosen = None if self.setup.generates else self._log_probabilities()
        if (reference := self._reference) is not None:
            self._reference = None
            if (gap := self._gap(chosen)) is not None or reference.kind == "model":
                self.emit(replace(reference, gap=None if is_noisy(self.trainer) else gap))
        if chosen is not None and self._tokens:
            self._window.append(chosen)
            if len(self._window) == WINDOW_BATCHES:
                self.end()
        return DONE if self.setup.generates else None

    def end(self) -> None:
        window, self._window = self._window, []
        if len(window) >= MIN_WINDOW_BATCHES:
            policy, reference = (sum(each) / len(window) for each in zip(*window, strict=True))
            self.emit(ChosenLikelihood(policy, reference, self._tokens / self._answers, len(window)))
        elif window:
            self.reporter.checked(ChosenLikelihood)

    def _log_probabilities(self, side: str = "chosen") -> tuple[float, float] | None:
        """The mean log probability of one side under the policy and the reference.

        TRL logs the first, and a reward that is beta times their difference.
        """
        other = "rejected" if side == "chosen" else "chosen"
        has_side = any(latest_metric(self.trainer, f"{name}/{side}") is not None for name in _METRICS)
        if not has_side and self._is_unpaired and latest_metric(self.trainer, f"rewards/{other}") is not None:
            return None
        reward, policy = (logged(self.reporter, self.trainer, f"{name}/{side}") for name in _METRICS)
        if reward is None or policy is None or not isfinite(reward + policy):
            return None
        reference = policy - reward / self._beta
        # A reference-free loss gives 0 here, up to the rounding of bfloat16.
        self._has_reference |= reference < 0.02 * policy
        return (policy, reference) if self._has_reference else None

    def _gap(self, chosen: tuple[float, float] | None) -> float | None:
        if self.setup.generates:
            return None if (kl := logged(self.reporter, self.trainer, "kl")) is None else abs(kl)
        side = chosen or self._log_probabilities("rejected")  # A KTO batch may have only rejected answers.
        return abs(side[0] - side[1]) * self._answers / self._tokens if side and self._tokens else None
