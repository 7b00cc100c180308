"""Observes the completions and rewards that a run computes anyway."""

from collections.abc import Callable, Iterable
from itertools import filterfalse
from math import isfinite, isnan, nan
from operator import mul
from typing import Any

from trainguard.checks.monitor import Monitor
from trainguard.checks.rewards.facts import LastRound, RewardFunction, Rollouts, Sampling, as_text
from trainguard.checks.rewards.readers.reward_functions import read_functions
from trainguard.compat import trl_rollouts
from trainguard.compat.hook_lookup import declared
from trainguard.compat.ownership import user_method
from trainguard.core.facts.batch import Batch
from trainguard.core.report_data import PaidCompletion, RolloutData
from trainguard.inspection.missing_hooks import logged, report_missing

SHOWN_COMPLETIONS, SHOWN_CHARACTERS = 3, 2000
_REWARD_TOLERANCE = 1e-6


class RolloutMonitor(Monitor):
    """Reads the rewards from the device once per round, right after the trainer has synchronized with it."""

    facts = (Rollouts, LastRound)
    live_only = "completions are generated only during training"

    def prepare(self) -> None:
        self._call: tuple[Any, ...] | None = None
        self._latest: Rollouts | None = None
        self._truncated: float | None = None
        self._length: float | None = None
        self._row_numbers: tuple[int, ...] = ()
        self._functions: tuple[RewardFunction, ...] = ()

    def start(self) -> None:
        self._sampling = _read_sampling(trainer := self.trainer)
        self._data = RolloutData(tuple(trainer.reward_func_names), self._sampling.limit)
        self.reporter.report._data.rollouts = self._data
        trl_rollouts.wrap_scoring(
            trainer, self.patcher, rewards=self.contained(self._rewards), whole_round=self.contained(self._round)
        )

    def forward(self, batch: Batch) -> None:
        self._row_numbers = batch.rows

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
                self.skip("the trainer computes its rewards with custom code", *self.facts)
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
            columns = map(_without_nan, zip(*values, strict=True))
            means = [sum(column) / len(column) if column else nan for column in columns]
            totals = [sum(_without_nan(map(mul, each, weights)) or [nan]) for each in values]
        groups = [totals[start : start + size] for start in range(0, count, size)]
        if not finite:
            groups = [group for group in map(_without_nan, groups) if len(group) > 1 and isfinite(sum(group))]
        varying = sum(max(group) - min(group) > _REWARD_TOLERANCE for group in groups)
        first = trainer.accelerator.process_index * len(completions)
        self._latest = rollouts = Rollouts(
            round_number=self._latest.round_number + 1 if self._latest else 1,
            functions=self._functions,
            sampling=self._sampling,
            group_size=size,
            rewards=values,
            totals=totals,
            means=means,
            comparable_groups=len(groups),
            varying_groups=varying,
            all_finite=finite,
            truncated_share=self._truncated or 0.0,
            completions=trl_rollouts.pooled(trainer, "completion", completions, first, count),
            local_offset=first,
            local_ids=ids,
            local_rows=rows,
            local_row_numbers=self._row_numbers,
        )
        self.emit(rollouts)
        length = sum(map(len, ids)) / len(ids) if self._length is None else self._length
        self._data.rounds.extend([(self.reporter.step, 1 - varying / rollouts.groups, length, *means)])
        self._keep_extremes(rollouts, prompts)

    def _keep_extremes(self, rollouts: Rollouts, local_prompts: Any) -> None:
        """Keeps the best and the worst completions for the HTML report.

        Each round adds at most one of each, so that they come from different prompts. The later one wins a tie.
        """
        totals = rollouts.totals
        scored = totals if rollouts.all_finite else list(filter(isfinite, totals))
        for kept, sign, pick in ((self._data.best, 1, max), (self._data.worst, -1, min)) if scored else ():
            index = totals.index(pick(scored))
            if len(kept) < SHOWN_COMPLETIONS or sign * totals[index] >= sign * kept[-1].total:
                prompts = trl_rollouts.pooled(self.trainer, "prompt", local_prompts, rollouts.local_offset, len(totals))
                rewards = tuple(rollouts.rewards[index])
                texts = _abridged(as_text(prompts[index])), _abridged(rollouts.text(index))
                others = [other for other in kept if other.completion != texts[1]]
                kept[:] = [PaidCompletion(totals[index], self.reporter.step, rewards, *texts), *others]
                kept.sort(key=lambda each: each.total, reverse=sign > 0)
                del kept[SHOWN_COMPLETIONS:]


def _abridged(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _without_nan(values: Iterable[float]) -> list[float]:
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
        greedy_setting=next((f"{key}={given.get(key)}" for key, holds in greedy.items() if holds), None),
        resumed=trainer.state.global_step > 0,
    )
