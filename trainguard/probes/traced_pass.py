"""A traced pass in a dry run, for when the real one cannot be traced or has not been run.

That is the case in preflight, under `torch.compile` and `nn.DataParallel`, and after an untraced step has failed.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from trainguard.batches.input_cloner import InputCloner
from trainguard.compat.models import without_adapters
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.crash import Crash
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.facts.setup import Setup
from trainguard.inspection.batch import copy_to
from trainguard.inspection.setup import module_paths
from trainguard.isolation.confinement import Refused
from trainguard.isolation.dry_run import Unavailable, UserCodeError, internal_code
from trainguard.layout._listener import listening
from trainguard.probes.fake_weights import needs_values
from trainguard.probes.model_dry_run import ModelDryRun, Subject, Weights
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.forward import Emit, ForwardTrace

Step = Callable[[Subject, Any], Any]


class Halt(BaseException):
    """Ends a pass early. An `except Exception` in the model does not catch it."""


class ModelEnd:
    """Records that the model has returned. Its hooks end with the dry run."""

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        self.reached, self._halts = False, setup.fused_loss
        for last in {model, getattr(without_adapters(model), "base_model", model) if setup.fused_loss else model}:
            last.register_forward_hook(internal_code(self._note))

    def _note(self, *_: Any) -> None:
        self.reached = True
        if self._halts:
            raise Halt  # All that follows is TRL's built-in loss, which is slow on fake tensors and needs no check.


@dataclass
class TracedPass:
    facts: list[Any] = field(default_factory=list)
    of_exception: list[Any] = field(default_factory=list)
    """The facts that explain an exception in which the pass ended."""
    reshapes: dict[str, int] = field(default_factory=dict)
    attending: set[str] = field(default_factory=set)
    bounds: IndexBounds | None = None
    exception: UserCodeError | None = None
    unavailable: str | None = None
    weights: Weights | None = None


def trace_in_dry_run(
    dry_run: ModelDryRun,
    setup: Setup,
    bounds: IndexBounds,
    inputs: Any,
    batch: Batch,
    candidates: list[IndexOutOfRange],
    stops: Callable[[Any], bool] = lambda fact: True,
    step: Step = Subject.loss,
) -> TracedPass:
    """`bounds` learns from the pass. `stops` says whether a contract's fact is to raise."""
    order = dry_run.cheapest(batch)
    has_fallback = "real" in order and dry_run.has_real_weights
    inputs = inputs if dry_run.on_host else copy_to(inputs)
    on_device = not dry_run.on_host

    def experiment(subject: Subject) -> TracedPass:
        result = TracedPass(bounds=bounds, weights=subject.weights)
        may_retry = has_fallback and subject.weights == "fake"

        def emit(fact: Any) -> bool:
            # The batch is not sent back, as the parent has it.
            result.facts.append(replace(fact, batch=None) if isinstance(fact, IndexOutOfRange | Crash) else fact)  # type: ignore[arg-type]
            return isinstance(fact, IndexOutOfRange)

        paths = module_paths(subject.model)
        trace = ForwardTrace(bounds, paths, batch, candidates, emit, needs_values=may_retry, on_device=on_device)
        with listening(lambda fact: (emit(fact), stops(fact))[1]):
            error, returned = _run(subject, setup, trace, emit, step, inputs)
        if error is None:
            trace.conclude(reached_loss=returned is None and subject.trainer is not None)
        elif isinstance(error, UserCodeError) and not (subject.weights == "fake" and needs_values(error)):
            known = len(result.facts)
            explained = trace.explain(error.__cause__ or error)
            result.facts, result.of_exception = result.facts[:known], result.facts[known:]
            result.exception = error
            if not explained and may_retry:
                raise error
        elif returned and not (may_retry and isinstance(error, Refused) and "fake" in str(error)):
            trace.conclude(reached_loss=False)
        elif not any(isinstance(fact, IndexOutOfRange) and fact.proven for fact in result.facts):
            raise Unavailable(f"{'on fake tensors, ' * (subject.weights == 'fake')}{error}")
        result.reshapes, result.attending = dict(trace.views.reshapes), trace.views.attending
        return result

    try:
        result = dry_run.run(experiment, *order)
    except Unavailable as reason:
        unproven = [each for each in candidates if each.kind != "position" or bounds.is_too_long(each)]
        return TracedPass(unproven, unavailable=f"the model cannot be run in a dry run ({reason})")
    vars(bounds).update(vars(result.bounds))
    for facts in (result.facts, result.of_exception):
        facts[:] = [replace(fact, batch=batch) if isinstance(fact, IndexOutOfRange | Crash) else fact for fact in facts]
    return result


def _run(
    subject: Subject, setup: Setup, trace: ForwardTrace, emit: Emit, step: Step, inputs: Any
) -> tuple[BaseException | None, bool | None]:
    """What ended the pass early, and if anything did, whether the model had returned by then."""
    model, end = subject.model, ModelEnd(subject.model, setup)
    cloner = InputCloner(setup.custom_loss, emit)
    inputs = copy_to(inputs)
    if setup.custom_loss:
        cloner.hook(model, ExitStack())  # The model ends with the dry run.
        cloner.begin(inputs, ())
    trace.follow(inputs)
    trace.start()
    try:
        with torch.no_grad(), suppress(Halt):
            step(subject, inputs)
            return None, None
        return None, True
    except (Unavailable, Refused) as error:
        return error, end.reached
    finally:
        trace.stop()
        cloner.end()
