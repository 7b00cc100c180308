"""The smallest changes with which a job would fit, each of them counted as the job itself is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from trainguard.compat.transformers_ import rehearsal
from trainguard.facts.memory import WayOut
from trainguard.isolation.dry_run import Unavailable
from trainguard.memory.sharding import Count, on_one_device
from trainguard.memory.step import Job, count

_MOST_DEVICES = 512
# With a few layers and tables that stay whole, 4-bit weights take at least this many bytes each.
_FOUR_BITS = 0.5


class _Change(NamedTuple):
    words: str
    apply: Callable[[Job], Job]


class WaysOut:
    def __init__(self, job: Job, first: Count, room: int, *, parameters: int, can_fuse_loss: bool) -> None:
        self._job, self._first, self._room, self._parameters = job, first, room, parameters
        self._memory = on_one_device(first, job.deployment)
        self._peaks = {"": self._memory.peak}
        self._lighter: list[_Change] = []
        """The changes that spare activations, and train the same weights."""
        model, deployment = job.trainer.model, job.deployment
        is_on = rehearsal.checkpointing(job.trainer.args)[0] or deployment.checkpointing
        if not is_on and getattr(model, "supports_gradient_checkpointing", False):
            self._lighter.append(_Change("gradient_checkpointing: true", _deployed(checkpointing=True)))
        if can_fuse_loss and deployment.on_gpu and not deployment.liger:
            self._lighter.append(_Change("use_liger_kernel: true", _deployed(liger=True)))

    def find(self) -> tuple[WayOut, ...]:
        if self._memory.batch.startswith("an evaluation") and (ways := self._in_evaluation()):
            return ways
        smallest = [self._batch(1)] if self._job.rows > 1 else []
        if self._memory.state <= self._room:
            singles = (self.largest_batch(), *(self._try(change) for change in self._lighter))
            if ways := tuple(filter(None, singles)) or tuple(filter(None, [self._try(*self._lighter, *smallest)])):
                return ways
        lean = [*self._lighter, *smallest]
        if self._first.passing < self._room / 2 and (ways := self._with_less_state([])):
            return ways
        return self._with_less_state(lean)

    def _with_less_state(self, lean: list[_Change]) -> tuple[WayOut, ...]:
        return tuple(filter(None, (*self._adapters(lean), self._shards(lean))))

    def largest_batch(self) -> WayOut | None:
        """Memory grows about in step with the rows, so the sizes are tried from where that predicts a fit."""
        job, total = self._job, self._job.rows * self._job.accumulation
        if job.rows == 1 or (single := self._try(self._batch(1))) is None:
            return None
        a_row = max(self._memory.peak - single.peak, 1) / (job.rows - 1)
        most = min(job.rows - 1, 2 + int((self._room - single.peak) / a_row))
        sizes = [size for size in range(most, 1, -1) if total % size == 0]
        return next(filter(None, (self._try(self._batch(size)) for size in sizes)), single)

    def _batch(self, rows: int) -> _Change:
        steps = self._job.rows * self._job.accumulation // rows
        words = f"per_device_train_batch_size: {rows} with gradient_accumulation_steps: {steps}"
        return _Change(words, lambda job: replace(job, rows=rows, accumulation=steps))

    def _in_evaluation(self) -> tuple[WayOut, ...]:
        def lighten(job: Job) -> Job:
            return replace(job, rows_at_once=1, evaluated_rows=1)

        words = "per_device_eval_batch_size: 1 with eval_accumulation_steps: 1"
        return tuple(filter(None, [self._try(_Change(words, lighten))]))

    def _adapters(self, lean: list[_Change]) -> Iterator[WayOut | None]:
        job, deployment = self._job, self._job.deployment
        is_adapted = self._first.trained_elements < self._parameters / 2
        if not (is_adapted or find_spec("peft")):
            return
        lora = (
            []
            if is_adapted
            else [_Change("LoRA of rank 16 on all linear layers", lambda each: replace(each, with_lora=True))]
        )
        share = (deployment.processes or 1) if deployment.stage == 3 else 1
        if lora and self._memory.weights <= self._room and (way := self._try(*lora, *lean)):
            yield way
        elif job.deployment.on_gpu and not deployment.bits and _FOUR_BITS * self._parameters / share < self._room:
            yield self._try(*lora, _Change("load_in_4bit: true", _deployed(bits=4)), *lean)

    def _shards(self, lean: list[_Change]) -> WayOut | None:
        if not (deployment := self._job.deployment).on_gpu:
            return None
        kind = deployment.sharding or "FSDP"
        job = _applied(self._job, [*lean, _Change("", _deployed(sharding=kind, stage=3))])
        try:
            counted = self._first if deployment.stage and not lean else count(job)
        except Unavailable:
            return None
        processes = max(deployment.processes or 1, 2)
        while processes <= _MOST_DEVICES:
            if (peak := on_one_device(counted, replace(job.deployment, processes=processes)).peak) <= self._room:
                words = f"{'FSDP' if kind == 'FSDP' else 'ZeRO-3'} over {processes} devices"
                return WayOut(", ".join([words, *(change.words for change in lean)]), peak)
            processes *= 2
        return None

    def _try(self, *changes: _Change) -> WayOut | None:
        job, words = _applied(self._job, changes), ", ".join(change.words for change in changes)
        if words not in self._peaks:
            try:
                self._peaks[words] = on_one_device(count(job), job.deployment).peak
            except Unavailable:
                return None
        return WayOut(words, peak) if (peak := self._peaks[words]) <= self._room else None


def _deployed(**changes: object) -> Callable[[Job], Job]:
    return lambda job: replace(job, deployment=replace(job.deployment, **changes))  # type: ignore[arg-type]


def _applied(job: Job, changes: Iterable[_Change]) -> Job:
    for change in changes:
        job = change.apply(job)
    return job
