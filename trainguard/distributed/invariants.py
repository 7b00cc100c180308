"""What the ranks compare before a training step. `consistency.py` does the communication."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from trainguard.checks.ranks.facts import ConfigMismatch, DoubleSplit, Drift, UnjoinedDrift
from trainguard.compat import parallelism
from trainguard.compat.models import is_compiled, is_sharded
from trainguard.compat.patcher import Patcher
from trainguard.compat.shards import has_replicas
from trainguard.compat.torch_.tensors import is_plain
from trainguard.distributed import checksums
from trainguard.engine.reporter import Reporter
from trainguard.inspection.launch import read_plan
from trainguard.inspection.setup import TrainingObjects

# Enough to distinguish two shards even if their first rows are alike.
_FIRST_ROWS = 4
_CUSTOM_SPLIT = "the dataset's custom code may split it by rank, which cannot be observed"


def group_by_value(values: Mapping[int, Any]) -> dict[Any, tuple[int, ...]]:
    """The ranks by their value, the most common first."""
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return {value: tuple(ranks[value]) for value in sorted(ranks, key=lambda value: -len(ranks[value]))}


def config_mismatches(settings: Mapping[int, Mapping[str, Any]]) -> Iterator[ConfigMismatch]:
    for name in dict.fromkeys(name for each in settings.values() for name in each):
        split = group_by_value({rank: each[name] for rank, each in settings.items() if name in each})
        if len(split) > 1:
            yield ConfigMismatch(name, split)


class RankInvariant:
    """Something on which all ranks should agree."""

    facts: ClassVar[tuple[type, ...]]

    def __init__(self, reporter: Reporter, run: TrainingObjects) -> None:
        self.reporter, self.run = reporter, run

    def digest(self, turn: int) -> int | None:
        """This rank's digest at its `turn`-th training vote, counted from 0. None abstains."""
        raise NotImplementedError

    def details(self) -> Any | None:
        """What to send to the other ranks when the digests differ."""
        raise NotImplementedError

    def conclude(self, details: Mapping[int, Any]) -> list[Any]:
        """The facts, from the details of the ranks that have any."""
        raise NotImplementedError


class SamePlan(RankInvariant):
    facts = (ConfigMismatch,)

    def digest(self, turn: int) -> int | None:
        return checksums.text_digest(self.details()) if turn == 0 else None

    def details(self) -> dict[str, Any]:
        accelerator, trainer = self.run.accelerator, self.run.trainer
        return read_plan(accelerator, trainer, parallelism.training_loader(accelerator, trainer))

    def conclude(self, details: Mapping[int, Any]) -> list[Any]:
        return list(config_mismatches(details))


class SameDataset(RankInvariant):
    """Accelerate's split is correct only if every rank gives it the whole dataset."""

    facts = (DoubleSplit,)
    _ways: int | None = None

    def digest(self, turn: int) -> int | None:
        if turn:
            return None
        accelerator, model = self.run.accelerator, self.run.model
        if (loader := parallelism.training_loader(accelerator, self.run.trainer)) is None:
            self.reporter.not_applicable("Accelerate does not split the loader", DoubleSplit)
            return None
        peers = parallelism.batch_peers(model, accelerator, parallelism.ddp_around(model, accelerator))
        if split := parallelism.double_split(loader, accelerator, accelerator.num_processes // peers if peers else 1):
            self.reporter.emit(split)
            return None
        if (ways := parallelism.index_split(loader)) == 1:
            if parallelism.splits_opaque_stream(loader):
                self.reporter.skip(_CUSTOM_SPLIT, DoubleSplit)
            else:
                self.reporter.checked(DoubleSplit)
            return None
        rows = []
        with suppress(IndexError):
            for index in range(_FIRST_ROWS):
                rows.append(parallelism.stored_row(loader.dataset, index))
        if not (content := checksums.row_content(rows)):
            self.reporter.skip(_CUSTOM_SPLIT, DoubleSplit)
            return None
        self._ways = ways
        self.reporter.checked(DoubleSplit)
        return checksums.text_digest(content)

    def details(self) -> int | None:
        return self._ways

    def conclude(self, details: Mapping[int, Any]) -> list[Any]:
        return [DoubleSplit("rows", max(details.values()), ranks=tuple(details))]


class _Replica(NamedTuple):
    weight: int
    trainable: bool
    gradient: int
    cause: str | None
    """Why DDP does not reduce its gradient, if it does not."""


class SameWeights(RankInvariant):
    """Sums some of the parameters at each turn, and votes with the previous turn's sums, which are on the host now."""

    facts = (Drift, UnjoinedDrift)

    def __init__(self, reporter: Reporter, run: TrainingObjects) -> None:
        super().__init__(reporter, run)
        self._ddp = ddp = parallelism.ddp_around(run.model, run.accelerator)
        self._parameters: dict[str, Any] = {}
        self._in_order: list[Any] = []
        self._pending: checksums.PendingSums | None = None
        self._unsynced = self._bypassed = self._entered = self._sees_wrapper = False
        self._turn = 0
        self._gradients: dict[int, tuple[checksums.PendingSums, int]] = {}
        """For each parameter, the checksum of its gradient in the update before it was last summed. Not yet read."""
        self._uses_zero = parallelism.zero_keeps_replicas(run.model, run.accelerator, run.optimizer)
        self._is_synchronized = ddp is not None or self._uses_zero
        if not any(has_replicas(p, run.accelerator.num_processes) for p in run.model.parameters()):
            reporter.not_applicable("the model is fully sharded, so it has no replicas", Drift)
        elif is_sharded(run.model) or not (
            self._uses_zero or parallelism.strategy(run.accelerator).startswith("MULTI_")
        ):
            self._stop("the model is partly sharded, or synchronized by something other than DDP or ZeRO")
        elif ddp is not None and ddp.process_group.size() != run.accelerator.num_processes:
            self._stop("DDP spans only a subset of the ranks")
        elif reporter.wants(Drift if self._is_synchronized else UnjoinedDrift):
            replicated = parallelism.replicated_parameters(run.model, ddp)
            self._watch({name: p for name, p in replicated.items() if is_plain(p.data) and not p.is_quantized})
            if not self._is_synchronized:
                reporter.skip("the model is not wrapped in DDP", Drift)
            elif len(self._parameters) < len(replicated):
                reporter.skip("parameters that are offloaded or of a tensor subclass are not compared", Drift)

    def _watch(self, parameters: dict[str, Any]) -> None:
        self._parameters, self._in_order, self._pending = parameters, list(parameters.values()), None
        self._sums = checksums.ParameterSums()

    def _stop(self, reason: str) -> None:
        self._watch({})
        self.reporter.skip(reason, Drift)

    def watch_wrapper(self, patcher: Patcher) -> None:
        def entered(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._entered = True
            return original(*args, **kwargs)

        if self._ddp is not None and not is_compiled(self.run.model):
            self._sees_wrapper = parallelism.wrap_ddp_forward(self._ddp, patcher, entered)

    def backward(self) -> None:
        self._unsynced = self._ddp is not None and not self._ddp.require_backward_grad_sync

    def update(self) -> None:
        self._bypassed, self._entered = self._bypassed or (self._sees_wrapper and not self._entered), False
        share = (
            () if self._uses_zero else self._in_order[(self._turn + 1) % checksums.CYCLE_STEPS :: checksums.CYCLE_STEPS]
        )
        if gradients := {id(p): p.grad for p in share if is_plain(p.grad)}:
            sums = checksums.PendingSums(map(checksums.bit_sum, gradients.values()))
            self._gradients |= {key: (sums, index) for index, key in enumerate(gradients)}
        if self._unsynced and self._parameters:
            self._stop("updates are made under no_sync, as in local SGD")

    def digest(self, turn: int) -> int | None:
        if turn % checksums.CYCLE_STEPS == 0 and parallelism.lets_replicas_differ(self._ddp, self.run.optimizer):
            self._stop("a communication hook or a model averager may let the replicas differ, as in local SGD")
        self._turn = turn
        if not self._parameters:
            return None
        digest = None if self._pending is None else self._pending.digest()
        if turn == 1 and self._is_synchronized:
            self.reporter.checked(Drift)
        share = self._in_order[turn % checksums.CYCLE_STEPS :: checksums.CYCLE_STEPS]
        self._pending = checksums.PendingSums(map(self._sums.of, share))
        return digest

    def details(self) -> dict[str, _Replica] | None:
        reduced = parallelism.reduced_parameters(self._ddp)
        return {
            name: _Replica(
                int(checksums.bit_sum(p)),
                p.requires_grad,
                self._gradient_sum(p),
                "bypassed" if self._bypassed else "moved" if reduced is not None and id(p) not in reduced else None,
            )
            for name, p in self._parameters.items()
        } or None

    def _gradient_sum(self, parameter: Any) -> int:
        known = self._gradients.get(id(parameter))
        return 0 if known is None else known[0].sums()[known[1]]

    def conclude(self, details: Mapping[int, Any]) -> list[Any]:
        first, *others = details.values()
        if any(other.keys() != first.keys() for other in others):
            self._stop("the ranks hold different parameters")
            return []
        differing = [name for name in first if any(other[name].weight != first[name].weight for other in others)]
        trained = [name for name in differing if any(each[name].trainable for each in details.values())]
        # What is known to differ is left out from now on, so that the ranks do not exchange it at every step.
        self._watch({} if trained else {name: p for name, p in self._parameters.items() if name not in differing})
        if not differing:
            return []
        names = trained or differing
        split = group_by_value({rank: each[names[0]].weight for rank, each in details.items()})
        cause: Any = next(filter(None, (each[name].cause for each in details.values() for name in trained)), None)
        unequal = any(len({each[name].gradient for each in details.values()}) > 1 for name in trained)
        cause = cause or ("gradients" if unequal else "changed")
        drift = Drift(tuple(names), len(first), tuple(split.values()), bool(trained), cause)
        return [drift] if self._is_synchronized else [UnjoinedDrift(drift)] if trained else []
