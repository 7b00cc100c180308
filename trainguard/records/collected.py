"""What a run gathers for its records as it goes. Each part is worked out once, however many checkpoints follow."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from trainguard.core.facts.setup import ModelFacts
from trainguard.core.report_data import ReportData
from trainguard.inspection.setup import TrainingObjects
from trainguard.records.answers import markup_of
from trainguard.records.data import datasets_of, describe_dataset, with_batches
from trainguard.records.prompts import media_moments, prompt_edges
from trainguard.records.rows import Rows
from trainguard.records.run_info import describe_run
from trainguard.records.sample import RowSample
from trainguard.records.sections import DataInfo, Examples, Moments, RunHistory, RunInfo, Split, Weight

HELD_OUT_EXAMPLES, TRAINING_EXAMPLES = 32, 16
TRAINING_ROWS = 64
"""How many of the first rows the figures about batches are from."""
T = TypeVar("T")


class Collected:
    def __init__(self, facts: ModelFacts, tokenizer: Any = None) -> None:
        self.facts, self._tokenizer = facts, tokenizer
        self.is_mixed = False
        """Whether the run computes in mixed precision."""
        self.generates = False
        """Whether its batches are prompts, from which it generates what it trains on."""
        self.is_resumed = False
        self.keeps_rows = True
        """Whether a record may hold anything that quotes the data."""
        self.rows = Rows()
        self.start_weights: dict[str, Weight] = {}
        self.training, self.held_out = RowSample(TRAINING_ROWS), RowSample(HELD_OUT_EXAMPLES)
        self.evaluation: str | None = None
        """The name of the evaluation set that `held_out` is from."""
        self.report: ReportData | None = None
        self.earlier = RunHistory()
        """The curves from before a resume."""
        self._known: dict[str, tuple[Any, Any]] = {}

    @property
    def version(self) -> tuple[int, int]:
        """It changes whenever the examples may have."""
        return self.training.seen, self.held_out.seen

    def run_info(self, run: TrainingObjects) -> RunInfo:
        return self._once("run", None, describe_run, run)

    def data(self, run: TrainingObjects) -> DataInfo:
        datasets = datasets_of(run)
        if run.trainer is None and datasets.get("eval") is datasets.get("train"):  # A loop may evaluate on both.
            datasets.pop("eval", None)
        splits = {
            name: self._once(f"dataset {name}", None, describe_dataset, dataset, self.facts, self._markup)
            for name, dataset in datasets.items()
        }
        for name, sample in (("train", self.training), (self.evaluation, self.held_out)):
            # Rows without an index are numbered as they arrive, and a resumed run has skipped some.
            is_shifted = self.is_resumed and name == "train" and any(each.row is None for each in sample.examples())
            if name is not None and sample.seen and not is_shifted:
                given = splits.get(name, Split()), sample, self.facts, self._markup
                splits[name] = self._once(f"batches {name}", sample.seen, with_batches, *given)
        return DataInfo(splits)

    def prompt_edges(self) -> tuple[list[int], list[int]]:
        if not self.keeps_rows:
            return [], []
        given = self.training.examples(), self.facts.causal and not self.generates, self._markup
        return self._once("prompts", self.training.seen, prompt_edges, *given)

    def media(self) -> dict[str, Moments]:
        return self._once("media", self.training.seen, media_moments, self.training.examples())

    def examples(self) -> Examples:
        if self.generates:
            return Examples(why_none="the trainer generates what it trains on")
        found = Examples(self.held_out.examples(), self.training.examples(TRAINING_EXAMPLES))
        found.evaluation = self.evaluation if found.held_out else None
        if not (found.held_out or found.training):
            found.why_none = self.training.why_none or "no batch of tensors has passed"
        return found

    @cached_property
    def _markup(self) -> list[int]:
        return markup_of(self._tokenizer, self.facts)

    def _once(self, name: str, version: Any, build: Callable[..., T], *given: Any) -> T:
        if name not in self._known or self._known[name][0] != version:
            self._known[name] = version, build(*given)
        result: T = self._known[name][1]
        return result
