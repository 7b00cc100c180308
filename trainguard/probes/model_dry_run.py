"""Dry runs of a model and its loss: chooses the weights to run on, and puts them in place in the child."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, prod
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from trainguard.compat import models
from trainguard.compat.ownership import is_library_model
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.trainer import own_preparation, prepare_for_dry_run
from trainguard.compat.transformers_.weightless import needs_kernels
from trainguard.compat.trl_rollouts import generates
from trainguard.facts.batch import Batch
from trainguard.inspection.randomness import randomness_kept
from trainguard.isolation.dry_run import DryRun, NoResources, Stalled, Unavailable, can_fork, is_isolated, user_code
from trainguard.probes.fake_weights import fake_weights, replace_tensors
from trainguard.probes.tiny_model import tiny_model

T = TypeVar("T")
Weights = Literal["fake", "real", "tiny"]
"""Fake tensors in the weights' places, the weights themselves, or a small model of the same classes."""
LoopLoss = Callable[[nn.Module, Any], Any]
"""Calls a model with a batch as a checked loop does. It returns the output where the loop's loss is not known."""

COPIED_BYTES = 1 << 30
"""A child cannot read an accelerator's memory. A model up to this size is copied to the host for it."""
SMALL_PASS = 2 * 10**9
"""Parameters times input elements. Up to this, a real pass takes less time than the first one on fake tensors."""
TOKEN_PAIRS = 1 << 21
"""Rows times the square of their length. Beyond this, fake weights come first, as they need no memory for attention."""
LONGEST_ROW = 4096
"""Attention over longer rows may take more memory on the host than the run has."""


@dataclass
class Subject:
    """What an experiment runs. Its methods raise `UserCodeError` for an exception of the model or the loss."""

    model: nn.Module
    weights: Weights
    trainer: Any | None
    loop_loss: LoopLoss | None = None

    def loss(self, inputs: Any, **options: Any) -> Any:
        """Without a trainer, or with prompts, only the model is called, with the columns that its `forward` names."""
        if self.trainer is not None and not generates(self.trainer):
            prepares = own_preparation(self.trainer)
            with user_code():
                inputs = prepares(inputs) if prepares else inputs
                return self.trainer.compute_loss(self.model, inputs, **options)
        if self.loop_loss is not None:
            with user_code():
                return self.loop_loss(self.model, inputs)
        if not isinstance(inputs, Mapping):
            raise Unavailable("only the loop knows how it calls the model with a batch that is no mapping")
        accepted = inspect.signature(models.forward_of(models.without_adapters(self.model))).parameters
        return self.call({key: value for key, value in inputs.items() if key in accepted or key.startswith("cu_seq")})

    def call(self, inputs: Any) -> Any:
        # A cache would hide document borders from the model, and a sharded run trains without one.
        cached = self.weights == "tiny" and getattr(self.model.config, "use_cache", False)
        with user_code():
            return self.model(**inputs, **{"use_cache": False} if cached else {})


class ModelDryRun:
    def __init__(self, model: nn.Module, trainer: Any | None = None) -> None:
        self.model, self.trainer = models.unwrapped(model), trainer
        self.loop_loss: LoopLoss | None = None
        self._host_copies: dict[int, torch.Tensor] | None = None
        self._stalled: Stalled | None = None
        self.on_failure: Callable[[str], Any] = str
        """Is told of an experiment that was given up for lack of memory or of a process."""

    @property
    def on_host(self) -> bool:
        return all(parameter.device.type in ("cpu", "meta") for parameter in self.model.parameters())

    @property
    def has_real_weights(self) -> bool:
        return self._obstacle("real") is None

    @property
    def smallest_faithful(self) -> tuple[Weights, ...]:
        """For a probe that needs values. Only the tiny model of a library's can use an accelerator's kernels."""
        if self.on_host and self.has_real_weights and can_fork():
            return ("real",)
        return ("tiny", "real") if self._runs_in_process("tiny") else ("real", "tiny")

    @property
    def for_unseen_batches(self) -> tuple[Weights, ...]:
        """`cheapest`, for batches that only the experiment builds."""
        size = sum(p.numel() for p in self.model.parameters() if not nn.parameter.is_lazy(p))
        return ("real",) if self.on_host and self.has_real_weights and size * LONGEST_ROW <= SMALL_PASS else ("fake",)

    def cheapest(self, batch: Batch) -> tuple[Weights, ...]:
        """For a pass without values. Real weights serve where they cost less, or where it needs them after all."""
        if any(column.integer and column.shape[-1:] > (LONGEST_ROW,) for column in batch.columns.values()):
            return ("fake",)
        return ("real",) if self.work_of(batch) <= SMALL_PASS else ("fake", "real")

    def work_of(self, batch: Batch) -> float:
        """For a pass on the real weights. Infinite if it cannot run on the host, or takes much memory there."""
        columns = batch.columns.values()
        pairs = [prod(column.shape) * column.shape[-1] for column in columns if column.integer and column.shape]
        if max(pairs, default=0) > TOKEN_PAIRS or not (self.on_host and self.has_real_weights):
            return inf
        size = sum(p.numel() for p in self.model.parameters() if not nn.parameter.is_lazy(p))
        return size * max((prod(column.shape) for column in columns), default=1)

    def run(self, experiment: Callable[[Subject], T], *order: Weights) -> T:
        """The experiment's value on the first kind of weights on which it runs. Raises `Unavailable` otherwise."""
        failures: list[Unavailable] = []
        try:
            return self._first_value(experiment, order, failures)
        finally:
            failures.clear()  # Their tracebacks hold these frames, and that cycle would keep the callers' alive.

    def _first_value(
        self, experiment: Callable[[Subject], T], order: tuple[Weights, ...], failures: list[Unavailable]
    ) -> T:
        obstacles = []
        for weights in order:
            if self._stalled is not None:
                raise self._stalled
            if obstacle := self._obstacle(weights):
                obstacles.append(obstacle)
                continue
            try:
                return self._attempt(experiment, weights)
            except Stalled as error:
                self._stalled = error
                raise
            except Unavailable as error:
                failures.append(error)
        if lack := next((str(failure) for failure in failures if isinstance(failure, NoResources)), None):
            self.on_failure(lack)
            raise NoResources(lack)
        raise failures[-1] if failures else Unavailable(obstacles[0])

    def run_before_stopping(self, experiment: Callable[[Subject], T], *, stops: bool) -> T:
        """On the real weights. If the run `stops` anyway, a library's model may be run on its accelerator."""
        if stops and not self.on_host and not models.is_sharded(self.model) and is_library_model(self.model):
            with randomness_kept():
                return experiment(Subject(self.model, "real", None))
        return self.run(experiment, "real")

    def copy_to_host(self) -> None:
        """Call this before a fork whose child is to make dry runs of its own."""
        self._host_copies = self._copies(weights=self.has_real_weights)

    def _obstacle(self, weights: Weights) -> str | None:
        if weights != "tiny" and models.is_sharded(self.model):
            return "a sharded model cannot be run by one rank alone"
        if weights != "real":
            return None
        if not models.has_weights(self.model):
            return "the model has no weights"
        parameters = [] if self.on_host else list(self.model.parameters())
        if sum(p.nbytes for p in parameters) > COPIED_BYTES or any(type(p) is not nn.Parameter for p in parameters):
            return "the model is quantised or too large to be copied from its accelerator"
        return None

    def _runs_in_process(self, weights: Weights) -> bool:
        """The user's code never does, unless the model has no weights, so that this is no training process."""
        if weights == "tiny" and is_library_model(self.model):
            return not (can_fork() and (self.on_host or is_isolated()))
        return not can_fork() and not models.has_weights(self.model)

    def _attempt(self, experiment: Callable[[Subject], T], weights: Weights) -> T:
        if self._runs_in_process(weights):
            with randomness_kept(), warnings.catch_warnings(action="ignore"):
                if weights == "tiny":
                    return experiment(Subject(tiny_model(self.model, models.device_of(self.model)), weights, None))
                return self._on(copy.deepcopy(self.model), experiment, weights, {})
        copies = self._host_copies
        if copies is None:
            copies = {} if weights == "tiny" or self.on_host else self._copies(weights=weights == "real")
        return DryRun().run(lambda: self._on(self.model, experiment, weights, copies))

    def _on(self, model: nn.Module, experiment: Callable[[Subject], T], weights: Weights, copies: dict[int, Any]) -> T:
        # Beside a model that is sharded or on an accelerator, the loss may run another such model first.
        trainer = None if weights == "tiny" and (models.is_sharded(model) or not self.on_host) else self.trainer
        with Patcher() as patcher:
            if trainer is not None:
                prepare_for_dry_run(trainer, patcher)
            if weights == "tiny":
                return experiment(
                    Subject(tiny_model(model, torch.device("cpu")).train(), weights, trainer, self.loop_loss)
                )
            replaced = replace_tensors(model, lambda tensor: copies.get(id(tensor), tensor))  # noqa: F841 (a child must not free an accelerator's memory)
            if weights == "real":
                return experiment(Subject(model.train(), weights, trainer, self.loop_loss))
            for config in filter(None, (vars(module).get("config") for module in model.modules())):
                if needs_kernels(getattr(config, "_attn_implementation", None)):
                    config._attn_implementation = "eager"
            with fake_weights(model):
                return experiment(Subject(model.train(), weights, trainer, self.loop_loss))

    def _copies(self, *, weights: bool) -> dict[int, torch.Tensor]:
        copies = {id(buffer): buffer.cpu() for buffer in self.model.buffers() if not (buffer.is_cpu or buffer.is_meta)}
        for parameter in self.model.parameters() if weights and not self.on_host else ():
            copies[id(parameter)] = nn.Parameter(parameter.detach().cpu(), parameter.requires_grad)
        return copies
