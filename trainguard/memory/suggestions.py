"""Finds the smallest changes that make a job fit. Each is simulated in the same way as the job itself.

For float32 weights, bfloat16 comes first. If weights, gradients and optimizer state fit: a smaller batch with the same
effective size, gradient checkpointing and Liger, alone or else together. Otherwise: LoRA, then 4-bit weights, and the
fewest devices, in powers of two, that FSDP or ZeRO-3 needs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from trainguard.checks.run.facts.memory import Suggestion
from trainguard.compat.transformers_ import first_step
from trainguard.isolation.dry_run import Unavailable
from trainguard.memory.fit import Counts, fits
from trainguard.memory.step import MemoryJob, count
from trainguard.memory.weights import is_loaded_in_float32, parameter_counts

_MAX_DEVICES = 512
# A lower bound, since the embeddings and a few layers are not quantized.
_BYTES_PER_4_BIT_WEIGHT = 0.5


class _Change(NamedTuple):
    description: str
    apply: Callable[[MemoryJob], MemoryJob]


class Suggestions:
    def __init__(self, job: MemoryJob, counts: Counts, *, can_fuse_loss: bool) -> None:
        self._job, self._counts, self._can_fuse_loss = job, counts, can_fuse_loss
        self._all = fits(counts, job.deployment)
        self._memory, self._room = self._all[0].memory, self._all[0].room
        self._tried: dict[str, Counts] = {"": counts}
        self._lighter: list[_Change] = []
        """The changes that save activation memory without changing what is trained."""
        model, deployment = job.trainer.model, job.deployment
        is_on = first_step.checkpointing(job.trainer.args)[0] or deployment.checkpointing
        if not is_on and getattr(model, "supports_gradient_checkpointing", False):
            self._lighter.append(_Change(self._set("gradient_checkpointing", True), _deployed(checkpointing=True)))
        if can_fuse_loss and deployment.on_gpu and not deployment.liger:
            self._lighter.append(_Change(self._set("use_liger_kernel", True), _deployed(liger=True)))

    def _set(self, key: str, value: object) -> str:
        return f"{key}: {str(value).lower()}" if self._job.deployment.is_recipe else f"{key}={value}"

    def find(self) -> tuple[Suggestion, ...]:
        if self._memory.batch.startswith("an evaluation") and (found := self._in_evaluation()):
            return found
        job, half = self._job, self._half()
        if not (job.deployment.on_gpu and is_loaded_in_float32(job.trainer.model, job.deployment)):
            return self._in_its_dtype()
        if way := self._try(half):
            return way, *self._in_its_dtype()
        if (counts := self._tried.get(half.description)) is None:
            return self._in_its_dtype()
        halved = Suggestions(half.apply(job), counts, can_fuse_loss=self._can_fuse_loss)
        found = tuple(replace(way, change=f"{half.description}, {way.change}") for way in halved._in_its_dtype())
        return found[:1] + self._in_its_dtype() if self._memory.state <= self._room else found

    def _half(self) -> _Change:
        deployment = self._job.deployment
        description = (
            f"{deployment.dtype_key}: bfloat16" if deployment.dtype_key else "dtype=torch.bfloat16 in from_pretrained"
        )
        if deployment.autocast != "float16":
            return _Change(description, _deployed(in_bfloat16=True))
        # The loss scaler of fp16 does not accept gradients in half precision.
        description += f" with {self._set('bf16', True)} and {self._set('fp16', False)}"
        return _Change(description, _deployed(in_bfloat16=True, autocast="bfloat16"))

    def _in_its_dtype(self) -> tuple[Suggestion, ...]:
        smallest = [self._batch(1)] if self._job.rows > 1 else []
        if self._memory.state <= self._room and not self._counts.untrained:
            singles = (self.largest_batch(), *(self._try(change) for change in self._lighter))
            if found := tuple(filter(None, singles)) or tuple(filter(None, [self._try(*self._lighter, *smallest)])):
                return found
        lean = [*self._lighter, *smallest]
        if self._all[0].count.passing < self._room / 2 and (found := self._with_less_state([])):
            return found
        return self._with_less_state(lean)

    def _with_less_state(self, lean: list[_Change]) -> tuple[Suggestion, ...]:
        return tuple(filter(None, (*self._adapters(lean), self._shards(lean))))

    def largest_batch(self) -> Suggestion | None:
        """Memory grows about linearly with the batch size, so the search starts at the size that this predicts."""
        job, total = self._job, self._job.rows * self._job.accumulation
        if job.rows == 1 or (single := self._try(self._batch(1))) is None:
            return None
        bytes_per_row = max(self._memory.peak - single.peak, 1) / (job.rows - 1)
        most = min(job.rows - 1, 2 + int((self._room - single.peak) / bytes_per_row))
        sizes = [size for size in range(most, 1, -1) if total % size == 0]
        return next(filter(None, (self._try(self._batch(size)) for size in sizes)), single)

    def _batch(self, rows: int) -> _Change:
        steps = self._job.rows * self._job.accumulation // rows
        description = (
            f"{self._set('per_device_train_batch_size', rows)} with {self._set('gradient_accumulation_steps', steps)}"
        )
        return _Change(description, lambda job: replace(job, rows=rows, accumulation=steps))

    def _in_evaluation(self) -> tuple[Suggestion, ...]:
        def lighten(job: MemoryJob) -> MemoryJob:
            return replace(job, rows_at_once=1, evaluated_rows=1)

        description = f"{self._set('per_device_eval_batch_size', 1)} with {self._set('eval_accumulation_steps', 1)}"
        return tuple(filter(None, [self._try(_Change(description, lighten))]))

    def _adapters(self, lean: list[_Change]) -> Iterator[Suggestion | None]:
        deployment, (parameters, trained) = self._job.deployment, parameter_counts(self._job.trainer.model)
        is_adapted = trained < parameters / 2
        if not (is_adapted or find_spec("peft")):
            return
        lora = (
            []
            if is_adapted
            else [_Change("LoRA of rank 16 on all linear layers", lambda each: replace(each, with_lora=True))]
        )
        share = (deployment.processes or 1) if deployment.stage == 3 else 1
        weights, room = sum(each.memory.weights for each in self._all), sum(each.room for each in self._all)
        if lora and weights <= room and (way := self._try(*lora, *lean)):
            yield way
        elif deployment.on_gpu and not deployment.bits and _BYTES_PER_4_BIT_WEIGHT * parameters / share < room:
            yield self._try(*lora, _Change(self._set("load_in_4bit", True), _deployed(bits=4)), *lean)

    def _shards(self, lean: list[_Change]) -> Suggestion | None:
        if not (deployment := self._job.deployment).on_gpu:
            return None
        kind = deployment.sharding or "FSDP"
        job = _applied(self._job, [*lean, _Change("", _deployed(sharding=kind, stage=3))])
        try:
            counts = self._counts if deployment.stage and not lean else count(job)
        except Unavailable:
            return None
        processes = max(deployment.processes or 1, 2)
        while processes <= _MAX_DEVICES:
            (fit,) = fits(counts, replace(job.deployment, processes=processes))
            if fit.memory.peak <= fit.room:
                description = f"{'FSDP' if kind == 'FSDP' else 'ZeRO-3'} over {processes} devices"
                return Suggestion(", ".join([description, *(change.description for change in lean)]), fit.memory.peak)
            processes *= 2
        return None

    def _try(self, *changes: _Change) -> Suggestion | None:
        job, description = _applied(self._job, changes), ", ".join(change.description for change in changes)
        if description not in self._tried:
            try:
                self._tried[description] = count(job)
            except Unavailable:
                return None
        fit = fits(counts := self._tried[description], job.deployment)[0]
        is_enough = fit.memory.peak <= fit.room and not (counts.untrained or counts.cannot_offload)
        return Suggestion(description, fit.memory.peak) if is_enough else None


def _deployed(**changes: object) -> Callable[[MemoryJob], MemoryJob]:
    return lambda job: replace(job, deployment=replace(job.deployment, **changes))  # type: ignore[arg-type]


def _applied(job: MemoryJob, changes: Iterable[_Change]) -> MemoryJob:
    for change in changes:
        job = change.apply(job)
    return job
