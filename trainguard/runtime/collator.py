"""The collator wrapper for any DataLoader."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainguard.batches.collate import Collation, is_collating
from trainguard.compat.models import unwrapped
from trainguard.distributed.group import Ranks
from trainguard.engine.errors import internal_error
from trainguard.engine.reporter import Reporter
from trainguard.engine.rule_set import RuleSet
from trainguard.facts.batch import Alias, Batch
from trainguard.facts.forward import IndexOutOfRange
from trainguard.facts.moments import AtBatch
from trainguard.facts.setup import ModelFacts, Setup
from trainguard.findings import Report
from trainguard.inspection.batch import batch_facts
from trainguard.inspection.setup import find_tokenizer, module_paths, read_model, read_tokenizer
from trainguard.probes.traced_pass import Rehearsal
from trainguard.settings import live_guard_enabled, resolve
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.forward import ForwardTrace


class GuardedCollator:
    """Wraps a collate function: keeps label masking out of the inputs and the data set, checks each batch, and raises.

    With `model`, indices are checked against its tables; only their sizes are kept, so the wrapper pickles without
    the weights. Under `TrainGuardCallback` it steps back, and the callback does the work.
    """

    def __init__(
        self, collator: Callable[[Any], Any], *, model: nn.Module | None = None, tokenizer: Any = None, **settings: Any
    ) -> None:
        if not callable(collator):
            raise TypeError(f"the collator must be callable, not {type(collator).__name__}")
        facts = ModelFacts() if model is None else read_model(model)
        vars(self).update(
            __wrapped__=collator,
            _enabled=live_guard_enabled(),
            _settings=resolve(**settings),
            _setup=Setup(facts, read_tokenizer(find_tokenizer(tokenizer, collator))),
            _limits=IndexBounds(Setup(facts)),
            _collation=Collation(collator),
            _judge=None,
            _ledger=None,
        )
        if model is not None and self._enabled:
            _learn_tables(self._limits, model)

    def __call__(self, rows: Any) -> Any:
        if is_collating() or not self._enabled:
            return self.__wrapped__(rows)
        parcel = self._collation(rows)
        if self._judge is None:
            ledger = Reporter(Report(), Ranks(alone=True), raises=self._settings.on_error == "raise")
            vars(self).update(_judge=RuleSet(self._settings, self._setup), _ledger=ledger)
            parcel.facts.append(self._setup)
        try:
            unrepaired = any(isinstance(f, Alias) and f.outcome in ("rewritten", "untraced") for f in parcel.facts)
            if parcel.columns and not unrepaired:
                batch = batch_facts(parcel.batch, parcel.columns)
                parcel.facts += [batch, *filter(None, map(self._without_model, self._limits.candidates(batch)))]
        except Exception as error:
            parcel.facts.append(internal_error("batch", error))
        if parcel.error is None:
            parcel.facts.append(AtBatch(parcel.batch))
        for fact in parcel.facts:
            self._ledger.add(self._judge(fact), None, None)
        self._ledger.settle(cause=parcel.error)
        if parcel.error is not None:
            raise parcel.error
        return parcel.batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_judge": None, "_ledger": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _without_model(self, candidate: IndexOutOfRange) -> IndexOutOfRange | None:
        """Decide a candidate from the facts alone, since the batch's way through the model cannot be watched."""
        model, limits, batch = self._setup.model, self._limits, candidate.batch
        if candidate.kind == "position":
            proven = limits.positions is not None and candidate.value > candidate.limit
        elif candidate.kind == "token type":
            proven = candidate.key in limits.tables
        elif candidate.kind == "label":
            ids = batch.columns.get("input_ids")
            proven = model.stock and candidate.limit > 1 and (ids is None or len(ids.shape) == 2)
            proven &= bool(model.vocabulary) or batch.columns[candidate.key or ""].shape[1:] != (candidate.limit,)
        else:
            values = set(batch.array(candidate.key or "").ravel().tolist()) - model.placeholder_ids
            wrong = [value for value in values if not 0 <= value < candidate.limit]
            return replace(candidate, value=max(wrong), proven=True) if wrong else None
        return replace(candidate, proven=True) if proven else None


def _learn_tables(limits: IndexBounds, model: nn.Module) -> None:
    """Run a few ids through the model on the side, to see which of its tables hold positions and token types."""
    if not limits.model.other_tables or limits.model.tokens is None:
        return
    inputs = {"input_ids": torch.tensor([[7, 5, 9, 6, 8]]) % limits.model.tokens.rows}
    if not limits.model.encoder_decoder:
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    batch: Batch = batch_facts(inputs)
    with suppress(Exception):  # A model that needs other inputs keeps the limits that its config declares.
        rehearsal = Rehearsal(unwrapped(model), lambda module, example: module(**example))
        rehearsal.run(inputs, lambda: ForwardTrace(limits, module_paths(model), batch, [], lambda fact: True))
