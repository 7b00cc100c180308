"""Builds a record from a model, its tokenizer or processor, and what a run has collected. It calls none of their code.

A tokenizer is the exception. A fast one keeps the settings of its last call, so it is called in a dry run.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainguard.core.facts.setup import ModelFacts
from trainguard.inspection.setup import TrainingObjects, find_tokenizer, read_model
from trainguard.isolation.dry_run import DryRun, Unavailable
from trainguard.records import tokens
from trainguard.records.model import describe_model
from trainguard.records.record import Record
from trainguard.records.rows import Rows
from trainguard.records.sections import TokenInfo, Weight

SECTIONS = ("run", "model", "data", "tokens", "examples", "history")


@dataclass
class Collected:
    """What a run has seen so far."""

    rows: Rows = field(default_factory=Rows)
    start_weights: dict[str, Weight] = field(default_factory=dict)
    is_mixed: bool = False
    """Whether it computes in mixed precision."""


def capture(
    model: nn.Module,
    processor: Any = None,
    *,
    run: TrainingObjects | None = None,
    facts: ModelFacts | None = None,
    collected: Collected | None = None,
    sections: Collection[str] = SECTIONS,
    calls_tokenizer: bool = True,
) -> Record:
    """`processor` may be a tokenizer. Without a `run`, only `model` and `tokens` are filled.

    `model.outputs` is left to the caller, who knows whether the model may be run, and so is `add_tokenizer` if
    `calls_tokenizer` is false. Pass the model's `facts` if they have been read.
    """
    facts, collected = facts or read_model(model), collected or Collected()
    trainer = None if run is None else run.trainer
    record = Record(time.time(), trainer and trainer.state.global_step)
    if "model" in sections:
        record.model = describe_model(model, model if run is None else run.model, facts, mixed=collected.is_mixed)
        record.model.start_weights = collected.start_weights
    if "tokens" in sections:
        record.tokens = tokens.describe_inputs(model, processor, trainer, facts, collected.rows)
        if calls_tokenizer:
            with suppress(Unavailable):
                add_tokenizer(
                    record.tokens, find_tokenizer(processor, trainer and trainer.data_collator), collected.rows
                )
    return record


def add_tokenizer(section: TokenInfo, tokenizer: Any, rows: Rows) -> None:
    """Adds all that needs the tokenizer. Raises `Unavailable`, after noting the reason in the section."""
    try:
        if tokenizer is None:
            raise Unavailable("the guard was given no tokenizer")
        vars(section).update(vars(DryRun().run(lambda: tokens.with_tokenizer(section, tokenizer, rows))))
    except Unavailable as reason:
        section.no_tokenizer = str(reason)
        raise
