"""Observes the rollouts and rewards that a run makes anyway. In preflight it tries the reward functions."""

from collections.abc import Callable, Iterable
from itertools import filterfalse
from math import isfinite, isnan, nan
from operator import mul
from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.rewards.facts import LastRound, RewardFailure, RewardFunction, Rollouts, Sampling, as_text
from trainguard.checks.rewards.readers.reward_functions import read_functions
from trainguard.checks.rewards.readers.reward_trial import try_reward
from trainguard.compat import trl_rollouts
from trainguard.compat.hook_lookup import declared
from trainguard.compat.ownership import user_method
from trainguard.core.facts.batch import Batch
from trainguard.core.report_data import PaidCompletion, RolloutData
from trainguard.inspection.missing_hooks import logged, report_missing
from trainguard.isolation.dry_run import Unavailable

SHOWN_COMPLETIONS, SHOWN_CHARACTERS = 3, 2000
_SAME = 1e-6
_NO_REWARDS = "the trainer calls no reward functions"


class RolloutMonitor(Monitor):
    """Reads the rewards from the device once a round, right after the trainer has done so itself."""

    facts = (Rollouts, LastRound)

    def prepare(self) -> None:
        self._call: tuple[Any, ...] | None = None
        self._latest: Rollouts | None = None
        self._truncated: float | None = None
        self._length: float | None = None
        self._row_numbers: tuple[int, ...] = ()
        self._functions: tuple[RewardFunction, ...] = ()
        if not trl_rollouts.has_rewards(self.trainer):
            self.reporter.not_applicable(_NO_REWARDS, *self.facts)
        elif not self.live:
            self.reporter.leave_to_run("only the run generates completions", *self.facts)

    def start(self) -> None:
        if trl_rollouts.has_rewards(trainer := self.trainer):
            self._sampling = _read_sampling(trainer)
            self._data = RolloutData(tuple(trainer.reward_func_names), self._sampling.limit)
            self.reporter.report._data.rollouts = self._data
            self.patcher.wrap(trainer, trl_rollouts.REWARDS, self.contained(self._rewards))
            self.patcher.wrap(trainer, trl_rollouts.ROUND, self.contained(self._round))

    def forward(self, batch: Batch) -> Any:
        self._row_numbers = batch.rows
        return None if self.setup.generates else DONE

    def end(self) -> None:
        if self._latest is not None:
            self.emit(LastRound(self._latest), "train")

    def _rewards(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.reporter.split == "train":  # Read first, as a reward function may call `log`, which clears them.
            self._truncated = logged(self.reporter, self.trainer, "completions/clipped_ratio")
            self._length = logged(self.reporter, self.trainer, "completions/mean_length")
        rewards = original(*args, **kwargs)
        self._call = rewards, *args, *kwargs.values()
        return rewards

    def _round(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        call, self._call = self._call, None
        if call is not None and self.reporter.split == "train":
            self._observe(*call[:5])
        elif call is None and (point := declared(self.trainer, trl_rollouts.REWARDS)):
            if user_method(self.trainer, trl_rollouts.ROUND):
                self.skip("the trainer calculates its rewards in its own way", *self.facts)
            else:
                report_missing(self.reporter, [point])
        return result

    def _observe(self, tensor: Any, rows: Any, prompts: Any, completions: Any, ids: Any) -> None:
        trainer, count = self.trainer, len(tensor)
        if not self._functions:
            self._functions = tuple(read_functions(trainer, rows[0]))
        values, size = tensor.tolist(), trainer.num_generations
        means = [sum(column) / count for column in zip(*values, strict=True)]
        weights, finite = trainer.reward_weights.tolist(), isfinite(sum(means))
        if finite:
            totals = [sum(map(mul, each, weights)) for each in values]
        else:
            means = [sum(given) / len(given) if given else nan for given in map(_numbers, zip(*values, strict=True))]
            totals = [sum(_numbers(map(mul, each, weights)) or [nan]) for each in values]
        groups = [totals[start : start + size] for start in range(0, count, size)]
        if not finite:
            groups = [group for group in map(_numbers, groups) if len(group) > 1 and isfinite(sum(group))]
        varying = sum(max(group) - min(group) > _SAME for group in groups)
        first = trainer.accelerator.process_index * len(completions)
        self._latest = rollouts = Rollouts(
            number=self._latest.number + 1 if self._latest else 1,
            functions=self._functions,
            sampling=self._sampling,
            size=size,
            rewards=values,
            totals=totals,
            means=means,
            judged=len(groups),
            varying=varying,
            finite=finite,
            truncated=self._truncated or 0.0,
            completions=trl_rollouts.pooled(trainer, "completion", completions, first, count),
            first_own=first,
            own_ids=ids,
            own_rows=rows,
            own_row_numbers=self._row_numbers,
        )
        self.emit(rollouts)
        length = sum(map(len, ids)) / len(ids) if self._length is None else self._length
        self._data.rounds.extend([(self.reporter.step, 1 - varying / rollouts.groups, length, *means)])
        self._keep_extremes(rollouts, prompts)

    def _keep_extremes(self, rollouts: Rollouts, own_prompts: Any) -> None:
        """One a round at most, so that they are not all of one prompt. Among equals the later one is kept."""
        totals = rollouts.totals
        scored = totals if rollouts.finite else list(filter(isfinite, totals))
        for kept, sign, pick in ((self._data.best, 1, max), (self._data.worst, -1, min)) if scored else ():
            place = totals.index(pick(scored))
            if len(kept) < SHOWN_COMPLETIONS or sign * totals[place] >= sign * kept[-1].total:
                prompts = trl_rollouts.pooled(self.trainer, "prompt", own_prompts, rollouts.first_own, len(totals))
                rewards = tuple(rollouts.rewards[place])
                texts = _abridged(as_text(prompts[place])), _abridged(rollouts.text(place))
                others = [other for other in kept if other.completion != texts[1]]
                kept[:] = [PaidCompletion(totals[place], self.reporter.step, rewards, *texts), *others]
                kept.sort(key=lambda paid: paid.total, reverse=sign > 0)
                del kept[SHOWN_COMPLETIONS:]


def _abridged(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _numbers(values: Iterable[float]) -> list[float]:
    return list(filterfalse(isnan, values))


def _read_sampling(trainer: Any) -> Sampling:
    given = vars(trainer.args) | (getattr(trainer.args, "generation_kwargs", None) or {})
    greedy = {
        "do_sample": given.get("do_sample") is False,
        "top_k": given.get("top_k") == 1,
        "temperature": (given.get("temperature") or 0) < 0.3,
        "top_p": (given.get("top_p") or 1) < 0.3,
        "min_p": (given.get("min_p") or 0) > 0.7,
    }
    return Sampling(
        limit=trl_rollouts.completion_limit(trainer),
        masks_truncated=bool(getattr(trainer, "mask_truncated_completions", False)),
        greedy_by=next((f"{key}={given.get(key)}" for key, holds in greedy.items() if holds), None),
        resumed=trainer.state.global_step > 0,
    )


class RewardCallMonitor(Monitor):
    facts = (RewardFailure,)

    def prepare(self) -> None:
        if not trl_rollouts.has_rewards(self.trainer):
            self.reporter.not_applicable(_NO_REWARDS, RewardFailure)
        elif self.live:  # Each exception of a step is diagnosed.
            self.reporter.checked(RewardFailure)

    def preflight(self) -> None:
        if not trl_rollouts.has_rewards(trainer := self.trainer):
            return
        for place, name in enumerate(trainer.reward_func_names):
            try:
                if failure := try_reward(trainer, place, self.setup):
                    self.emit(failure, "train")
                self.reporter.checked(RewardFailure)
            except Unavailable as reason:
                self.skip(f"{name} could not be tried, as {reason}", RewardFailure)
