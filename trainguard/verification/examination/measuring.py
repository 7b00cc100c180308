"""Runs the saved model and then its base, the most telling measurements first, for as long as there is time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import GenerationConfig

from trainguard.checks.results.facts.examination import Answers, Swaps
from trainguard.compat import models
from trainguard.inspection.setup import read_model, read_tokenizer
from trainguard.records.answers import markup_of
from trainguard.records.sections import Examples, ModelInfo
from trainguard.verification.examination.base import NoBase, base_model, is_base_loaded
from trainguard.verification.examination.budget import Budget
from trainguard.verification.examination.device import choose_device, move
from trainguard.verification.examination.generation import Writer
from trainguard.verification.examination.rows import Kind, Row, is_in_range, usable_rows, with_answers
from trainguard.verification.examination.runner import SMALL_MODEL, CannotRun, Runner
from trainguard.verification.examination.scoring import Scored, score, task_of
from trainguard.verification.examination.swapping import SWAPPED_TASKS, Swapper
from trainguard.verification.folder import Consent, Folder
from trainguard.verification.inference import stop_ids
from trainguard.verification.loading import Loaded

ENOUGH_ROWS = 16
MIN_HELD_OUT_ROWS = 8
"""With fewer, the training rows are used if there are more of them."""
_DOUBTFUL_GAIN = 0.8
"""As a share of what the input is worth to the base."""


@dataclass
class Subject:
    folder: Folder
    loaded: Loaded
    tokenizer: Any
    consent: Consent


@dataclass
class Figures:
    """Of one model."""

    scored: list[Scored] = field(default_factory=list)
    swaps: Swaps | None = None
    swaps_on_training: Swaps | None = None
    answers: Answers | None = None


class Examination:
    def __init__(self, subject: Subject, kind: Kind, examples: Examples) -> None:
        self._subject, self.kind, model = subject, kind, subject.loaded.model
        self.facts = read_model(model)
        self.stops = (stop_ids(subject.folder, subject.loaded) or ((), ""))[0]
        held_out, training = (
            usable_rows(rows, model, self.facts, kind) for rows in (examples.held_out, examples.training)
        )
        if kind == "causal":
            tokenizer = read_tokenizer(subject.tokenizer)
            ends = self.facts.stop_ids.union(self.stops, tokenizer.stop_ids if tokenizer else ())
            markup = markup_of(subject.tokenizer, self.facts) if tokenizer else []
            held_out, training = (with_answers(rows, subject.tokenizer, ends, markup) for rows in (held_out, training))
        self.held_out = bool(held_out) and len(held_out) >= min(MIN_HELD_OUT_ROWS, len(training))
        self.rows, self._training = (held_out, training) if self.held_out else (training, [])
        self.budget = Budget(is_slow=sum(each.numel() for each in model.parameters()) >= SMALL_MODEL)
        self.trained, self.base = Figures(), Figures()
        self.task: str | None = None
        self.writer: Writer | None = None
        self.device = ""
        self.no_swaps: str | None = None
        self.no_base: str | None = None
        self.failed_generation: str | None = None

    def run(self, record: ModelInfo, device: torch.device | None, *, swaps: bool, answers: bool, doubts: bool) -> None:
        """With `doubts`, an unclear result gets further passes. Raises `CannotRun`."""
        subject, model = self._subject, self._subject.loaded.model
        move(model, device or choose_device(model))
        runner = Runner(model, self.facts, self.kind, self.budget)
        self.trained.scored = self._score(
            runner, self.rows[:ENOUGH_ROWS], "running the saved model", 0.25, is_needed=True
        )
        if len(self.trained.scored) == ENOUGH_ROWS:
            rest = self.rows[ENOUGH_ROWS:]
            # Each further row is run about four times in all.
            self.trained.scored += self._score(runner, rest, "running it on more rows", 0.11) if rest else []
        self.device, self.rows = str(runner.device), [each.row for each in self.trained.scored]
        self.task = task_of(self.trained.scored, self.kind, self.facts.problem_type) if self.rows else None
        if self.task is None:
            return
        if swaps and self.task in SWAPPED_TASKS and self.kind != "masked":
            try:
                self._swap_trained(runner, doubts=doubts)
            except CannotRun as reason:
                self.no_swaps = f"the model does not take another row's input: {reason}"
        if answers and subject.tokenizer is not None and self.kind in ("causal", "seq2seq", "ctc"):
            self.writer = Writer(self.rows, self.kind, subject.tokenizer)
            self.trained.answers = self._write_trained(runner)
        self.device = str(runner.device)
        try:
            self.budget.begin(
                "switching to the base model" if is_base_loaded(subject.folder) else "loading the base model", 1.0
            )
            self.budget.extend(seconds := runner.seconds_for([replace(row, encoded=None) for row in self.rows[:1]]))
            if self.budget.left <= seconds:
                raise NoBase("there was no time for it")
            with base_model(subject.folder, subject.loaded, record, subject.consent, runner.device) as base:
                self._run_base(base, doubts=doubts)
        except (NoBase, CannotRun) as reason:
            self.no_base = None if self.base.scored else str(reason)

    def answer_loss(self) -> float | None:
        """The saved model's, without the prompts."""
        parts = [
            each.losses[slice(*span)]
            for each in self.trained.scored
            if each.losses is not None and (span := each.row.answer)
        ]
        return float(torch.cat(parts).mean()) if parts else None

    def _score(
        self, runner: Runner, rows: Sequence[Row], stage: str, share: float, *, is_needed: bool = False
    ) -> list[Scored]:
        self.budget.begin(stage, share)
        return runner.run(rows, lambda row, logits: score(row, logits, self.kind), is_needed=is_needed)

    def _swap_trained(self, runner: Runner, *, doubts: bool) -> None:
        swapper = Swapper(runner, self.trained.scored, str(self.task))
        if obstacle := swapper.obstacle:
            self.no_swaps = obstacle
            return
        self.budget.begin("testing whether the model uses its input", 0.65)
        self.trained.swaps = found = swapper.swap(more=doubts, is_needed=True)
        if doubts and found and not found.shows_use():
            self.trained.swaps_on_training = self._swap_training(runner, "the model", 0.25)

    def _swap_training(self, runner: Runner, name: str, share: float) -> Swaps | None:
        rows = [replace(row, encoded=None) for row in self._training]
        scored = self._score(runner, rows, f"running {name} on training rows", share / 2) if rows else []
        if not scored or task_of(scored, self.kind, self.facts.problem_type) != self.task:
            return None
        self.budget.begin(f"testing whether {name} uses its input, on training rows", share / (2 - share))
        return Swapper(runner, scored, str(self.task)).swap(more=True)

    def _write_trained(self, runner: Runner) -> Answers | None:
        folder = self._subject.folder
        try:
            if folder.is_adapter and "generation_config" in folder.settings and self.kind != "ctc":
                with runner.calling():
                    models.without_adapters(runner.model).generation_config = GenerationConfig.from_pretrained(
                        folder.path
                    )
            return self._write(runner, self.trained, self.stops, "generating answers", 0.3)
        except CannotRun as reason:
            self.failed_generation = str(reason)
            return None

    def _write(
        self, runner: Runner, figures: Figures, stops: Sequence[int], stage: str, share: float
    ) -> Answers | None:
        assert self.writer is not None
        if self.kind == "ctc":
            logits = {each.row: each.logits for each in figures.scored if each.logits is not None}
            return self.writer.transcribed(logits, self.facts.pad_id or 0)
        self.budget.begin(stage, share)
        return self.writer.ask(runner, stops)

    def _run_base(self, model: Any, *, doubts: bool) -> None:
        facts, base, trained = read_model(model), self.base, self.trained
        if not all(
            is_in_range(row, models.without_adapters(model), facts, self.kind) for row in self.rows + self._training
        ):
            raise NoBase("the rows have tokens that were added to it")
        for row in self.rows:
            row.encoded = None
        runner = Runner(model, facts, self.kind, self.budget)
        base.scored = self._score(runner, self.rows, "running the base model", 0.45, is_needed=True)
        if not base.scored:
            raise NoBase("there was no time for it")
        if trained.swaps is not None:
            self.budget.begin("testing whether the base model uses its input", 0.4)
            base.swaps = Swapper(runner, base.scored, str(self.task)).swap(more=doubts and not self.held_out)
            if (
                doubts
                and base.swaps
                and (not trained.swaps.shows_use() or trained.swaps.gain < _DOUBTFUL_GAIN * base.swaps.gain)
            ):
                base.swaps_on_training = self._swap_training(runner, "the base model", 0.8)
        if self.writer is not None and trained.answers is not None:
            del self.writer.questions[len(trained.answers) :]
            base.answers = self._write(
                runner, base, sorted({*self.stops, *facts.generation_stops}), "generating the base model's answers", 1.0
            )
