"""Observes which tokens the model is trained on.

The targets are measured on the loss that really runs, for the first few batches. If they are the batch's labels, the
labels stand for them from then on. Where a fused loss of TRL's, Liger's or Unsloth's is not measured, it is known to
train the next label.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainguard.checks.labels.facts import Alignment, AllDataSeen, NoTargetYet
from trainguard.checks.labels.monitors.samples import SampleCollector
from trainguard.checks.labels.readers.loss_terms import LossTerms, Targets
from trainguard.checks.monitor import DONE, ModelCall, Monitor
from trainguard.compat.parallelism import sequence_ranks
from trainguard.compat.torch_ import graph
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.core.facts.supervision import Supervision
from trainguard.inspection import supervision as read
from trainguard.inspection.batch import batch_facts, copy_to
from trainguard.inspection.setup import trains_added_parts
from trainguard.isolation.dry_run import Unavailable, user_code
from trainguard.probes.fake_weights import LARGE
from trainguard.probes.model_dry_run import Subject

# Measuring a loss reads from the device, so a loss that makes its own targets is followed for a few batches only.
MEASURED_BATCHES = 4
# The stand-in logits of a dry run take rows x tokens x vocabulary floats, and have values only up to `LARGE`.
_DRY_ROWS, _DRY_TOKENS = 4, 48
_FEW_TARGETS = 8
_MATCHED = 0.9


class SupervisionMonitor(Monitor):
    facts = (Supervision, Alignment)

    def prepare(self) -> None:
        self._model = model = self.setup.model
        self._own_loss = not model.stock or model.own_loss or bool(self.setup.custom_loss)
        self._next_label = self.setup.fused_loss or (
            model.fuses_loss and not (self._own_loss or self.setup.label_smoothing)
        )
        self._follows_labels = not self._own_loss
        self._loss_shift: int | None = None
        self._measures = MEASURED_BATCHES if model.causal or not model.stock else 0
        self._padding_unmeasured = self._own_loss or model.fuses_loss
        """Labels on padding would be a finding, and a loss may leave them out, as Unsloth's does with images."""
        self._leaves_out_padding = False
        self._unseen_loss = False
        """Nothing could be learned of the loss, so the labels are judged only for as long as they are all -100."""
        self._cut = self.live and sequence_ranks(self.run.accelerator) > 1
        self._judged = self._rows = 0
        self._models_loss: Any = None
        self._waiting: dict[int, Batch] = {}
        """By their number, copies of the batches whose pass is to be measured. The pass may write into the batch."""
        self._measured: set[int] = set()
        self._terms: tuple[LossTerms, Batch] | None = None
        self._samples = SampleCollector(
            self.reporter.report, self.setup, self.reporter.settings.options, live=self.live
        )
        if self.setup.generates:
            self._measures, self._padding_unmeasured = 0, False
        if not model.causal or self.setup.generates:
            self.reporter.not_applicable("the loss is not seen to predict the next token", Alignment)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        ids = batch.columns.get("input_ids")
        if not batch.sampled or ids is None or len(ids.shape) != 2 or ids.high is None:
            if batch.number == 1 and self._model.causal:
                self.skip("the batch has no input_ids of shape (rows, tokens)", Alignment)
            return None
        padding = self._padding_unmeasured and self._follows_labels and self._trained_padding(batch).any()
        if self._measures or padding:
            self._measures -= bool(self._measures)
            if self.setup.fused_loss and read.from_completion_mask(batch):
                self._measures, self._padding_unmeasured = 0, False
                self.reporter.not_applicable("TRL's own loss takes its targets from the inputs", Alignment)
            elif self._next_label and not (self.run.traceable and (padding or self._model.fuses_loss)):
                self._learn(batch, read.assumed_targets(batch))
            elif self.run.traceable:
                self._waiting[batch.number] = replace(batch, values=copy_to(read.text_columns(batch)))
                self._measured.add(batch.number)
            else:
                self._measure_in_dry_run(inputs, batch)
        return None if self._measures or self._padding_unmeasured else DONE

    def sample(self, batch: Batch) -> None:
        if batch.number not in self._measured and not read.was_cut_in_place(batch):
            self._judge(batch, None)

    def forward(self, batch: Batch) -> Any:
        if self._terms is not None:  # The last pass had no backward pass that could be seen.
            self.after_backward()
        if batch.number in self._waiting:
            self._terms = LossTerms(self.run.dry_run.model, self._model), self._waiting.pop(batch.number)
        return self._retirement()

    def called(self, call: ModelCall) -> None:
        labels = call.inputs.get("labels") if isinstance(call.inputs, Mapping) else None
        if (
            self._model.stock
            and not self._model.causal
            and labels is not None
            and call.arguments.get("labels") is labels
        ):
            self._models_loss = getattr(getattr(call.output, "loss", None), "grad_fn", None)

    def loss(self, loss: Any, batch: Batch) -> Any:
        if (own := self._models_loss) is not None:  # A loop that trains on the model's own loss trains its labels.
            self._follows_labels |= own in graph.nodes(loss, stop_at=graph.PRODUCTS)
            self._models_loss = None
        if self._terms is not None:
            self._terms[0].follow(loss)
        return self._retirement()

    def after_backward(self) -> Any:
        if self._terms is not None:
            (terms, batch), self._terms = self._terms, None
            found = terms.read(*self._sources(batch))
            self._unseen_loss = not found and terms.hides_its_targets
            self._judge(batch, self._learn_from_terms(batch, found))
        return self._retirement()

    def data_end(self, batches: int) -> None:
        if self._judged == batches:
            self.emit(AllDataSeen())

    def pause(self) -> None:
        if self._terms is not None:
            self._terms[0].hooks.close()

    def close(self) -> None:
        unjudged = list(self._waiting.values())
        if self._terms is not None:
            self.pause()
            unjudged.insert(0, self._terms[1])
        for batch in unjudged:  # A run that stops in its first pass still shows its rows.
            self._samples.take(self._supervision(batch, None), [])

    def _retirement(self) -> Any:
        return None if self._measures or self._padding_unmeasured or self._waiting or self._terms else DONE

    def _learn_from_terms(self, batch: Batch, terms: list[Targets]) -> np.ndarray | None:
        """Returns the targets at the batch's positions, if the model got the batch's own ids."""
        aligned = [(read.align(term.ids, term.targets, batch.rows), term) for term in terms]
        if not aligned:
            return self._learn(batch, read.assumed_targets(batch) if self._next_label else None)
        alignment, term = max(aligned, key=lambda pair: (pair[0].matches[1] > _MATCHED, pair[0].targets))
        self.reporter.checked(Alignment)
        # Several heads, or a head beside the model's own, may each look their own way ahead.
        judged = not (term.extra_head and self.setup.model.vocabulary)
        judged &= sum(other.ids is term.ids for other in terms) == 1
        added = alignment.matches[2] > _MATCHED and (term.extra_head or trains_added_parts(self.run.dry_run.model))
        ids, width = batch.array("input_ids"), term.ids.shape[1]
        shared = self.run.sync.ranks.size > 1 and _has_labels_beyond(batch, width)
        if np.array_equal(ids[:, :width], term.ids) and not shared:
            targets = np.pad(term.targets, ((0, 0), (0, ids.shape[1] - width)), constant_values=IGNORE)
            return self._learn(batch, targets, judged=judged, added_head=added)
        if judged:
            self.emit(replace(alignment, added_head=added))
        # Of a pass that took a part of each row, only the absence of targets can be held against the labels.
        empty = width < ids.shape[1] and not (alignment.targets or read.has_target(batch))
        self._follows_labels = empty or (self._follows_labels and not self._own_loss)
        return None

    def _learn(
        self, batch: Batch, targets: np.ndarray | None, *, judged: bool = True, added_head: bool = False
    ) -> np.ndarray | None:
        if targets is None:
            self._measures, self._padding_unmeasured = 0, False
            self._follows_labels &= not self._own_loss
            if self._model.causal:
                self.skip(
                    "the loss has no term with hard targets that can be followed to the model's inputs", Alignment
                )
            return None
        shift, padding = read.loss_shift(batch, targets), self._trained_padding(batch)
        if shift is None and read.loss_shift(batch, targets, padding) == 1:
            shift, self._leaves_out_padding = 1, True
        alignment = read.align(batch.array("input_ids"), targets, batch.rows, shift)
        if judged:
            self.emit(replace(alignment, added_head=added_head))
        if alignment.loss_shift is None or _labels_lead(alignment) > 1:
            self._follows_labels &= not self._own_loss
            self._padding_unmeasured &= bool(self._measures)
            return targets
        self._follows_labels = True
        self._padding_unmeasured &= not padding.any()
        if alignment.targets >= _FEW_TARGETS:
            self._measures = 0
            self._adopt_shift(alignment)
        return targets

    def _adopt_shift(self, alignment: Alignment) -> None:
        same, following, after_next = alignment.matches
        self._loss_shift = alignment.loss_shift
        if max(following, after_next) > _MATCHED:
            self._model = replace(self._model, causal=True)
        elif same <= _MATCHED and alignment.loss_shift == 0:
            self._model = replace(self._model, causal=False)  # Some models that can generate are trained by MLM.
        # Labels that are shifted once too often or too seldom still mark the tokens that were meant.
        if self._model.causal and following < max(same, after_next):
            self._loss_shift = 0 if _labels_lead(alignment) > 0 else 1

    def _judge(self, batch: Batch, targets: np.ndarray | None) -> None:
        self._judged += 1
        findings = self.reporter.report.findings
        supervision, known = self._supervision(batch, targets), len(findings)
        self._cut = self._cut or read.shows_cut(batch)
        supervision.cut = self._cut or (read.could_be_cut(batch) and not read.has_target(batch))
        supervision.rows_before = self._rows
        self._rows += next((column.shape[0] for column in batch.columns.values() if column.shape), 1)
        self.emit(supervision)
        self._samples.take(supervision, findings[known:])

    def _supervision(self, batch: Batch, targets: np.ndarray | None) -> Supervision:
        if self.setup.generates:
            return replace(read.read_inputs(batch), kind="prompts")
        if self.setup.fused_loss and self._model.causal and (answers := read.from_completion_mask(batch)):
            return answers
        if self.setup.fused_loss and self._model.classes == 1 and "labels" not in batch.columns:  # A reward model.
            return replace(read.read_inputs(batch), kind="rows")
        self._unseen_loss = self._unseen_loss and not read.has_target(batch)
        if self._follows_labels or self._unseen_loss:
            labelled = read.from_labels(batch, self._model, self._loss_shift)
            if self._leaves_out_padding and labelled.trained is not None:
                labelled.trained &= ~self._trained_padding(batch)
            if labelled.trained is not None or targets is None:  # Labels that were cut with the logits tell nothing.
                return labelled
        if (
            targets is not None
            and self._model.causal
            and read.align(batch.array("input_ids"), targets).matches[1] > _MATCHED
        ):
            return read.from_targets(batch, targets)
        return read.read_inputs(batch)

    def _trained_padding(self, batch: Batch) -> np.ndarray:
        tokenizer = self.setup.tokenizer
        return read.labels_on_padding(batch, self._model.pad_id if tokenizer is None else tokenizer.pad_id)

    def _sources(self, batch: Batch) -> tuple[np.ndarray, list[np.ndarray]]:
        """What a fused loss may take its targets from: the ids, and the labels without and with those on padding."""
        labels = read.token_labels(batch)
        forms = [] if labels is None else [np.where(self._trained_padding(batch), IGNORE, labels), labels]
        return batch.array("input_ids"), forms

    def _measure_in_dry_run(self, inputs: Any, batch: Batch) -> None:
        small, terms = _cropped(batch, self._trained_padding(batch), self._model.vocabulary or 1), []
        if self.trainer is not None or self.run.dry_run.loop_loss is not None:
            try:
                dry_run = self.run.dry_run
                values = inputs if small is batch and isinstance(inputs, Mapping) else small.values
                terms = dry_run.run(
                    partial(self._measure, copy_to(values), self._sources(small)), *dry_run.cheapest(small)
                )
            except Unavailable:
                self._unseen_loss = self._judged == 0  # The run's own pass reports whatever is wrong with the batch.
        self._learn_from_terms(small, terms)

    def _measure(self, inputs: Any, sources: Any, subject: Subject, *, hidden_states: bool = False) -> list[Targets]:
        """The graph of the hidden states takes memory, so it is recorded only if the logits do not tell enough."""
        for parameter in subject.model.parameters():
            parameter.requires_grad = False
        terms = LossTerms(subject.model, self._model, stand_in=True)
        if hidden_states:
            terms.record_hidden_states()
        with torch.enable_grad():
            loss = subject.loss(copy_to(inputs))
            terms.hooks.close()
            # A fused loss does not call the head, so only the real weights show what it does.
            leaves = terms.stand_ins or (terms.embeddings if subject.weights == "real" else [])
            if not (leaves or hidden_states) and subject.weights == "real":
                return self._measure(inputs, sources, subject, hidden_states=True)
            if not (leaves and isinstance(loss, torch.Tensor) and has_values(loss) and loss.requires_grad):
                raise Unavailable("the loss is not computed from the logits alone")
            terms.follow(loss)
            with user_code():
                torch.autograd.grad(loss.sum(), leaves, allow_unused=True)
        found = terms.read(*sources)
        return found if found or hidden_states else self._measure(inputs, sources, subject, hidden_states=True)


class CutRowsMonitor(Monitor):
    """A rank's stretch of the rows may be all prompt, so only all ranks together can tell that nothing is trained."""

    facts = (NoTargetYet,)

    def prepare(self) -> None:
        self._waiting = True

    def batch(self, inputs: Any, batch: Batch) -> Any:
        cut = sequence_ranks(self.run.accelerator) > 1 or read.could_be_cut(batch)
        self._waiting = self._waiting and self.live and cut and not read.has_target(batch)
        self.run.sync.local_flags.targets = not self._waiting
        return None if self._waiting else DONE

    def before_update(self) -> Any:
        sync = self.run.sync
        if self._waiting and sync.ranks.size > 1:
            if sync.reduced_flags is None:
                self.skip("the rows are cut among ranks that could not vote on this step", NoTargetYet)
            self._waiting = sync.reduced_flags is not None and not sync.reduced_flags.targets
        if not self._waiting:
            return DONE
        self.emit(NoTargetYet(sync.ranks.size))
        return None


def _labels_lead(alignment: Alignment) -> int:
    """By how many positions the collator has shifted the labels. 0 where the targets are not the input tokens."""
    best = max(alignment.matches)
    return alignment.matches.index(best) - (alignment.loss_shift or 0) if best > _MATCHED else 0


def _has_labels_beyond(batch: Batch, width: int) -> bool:
    """Whether a pass over the first `width` tokens leaves targets to other ranks, as under context parallelism."""
    labels = batch.columns.get("labels")
    if labels is None or labels.high is None or len(labels.shape) != 2:
        return False
    return bool((batch.array("labels")[:, width + 1 :] != IGNORE).any())


def _cropped(batch: Batch, padding: np.ndarray, vocabulary: int) -> Batch:
    """A few rows around the first labels on padding, or else the first labels, for a batch of text and nothing else."""
    shape = batch.columns["input_ids"].shape
    if any(column.shape != shape for column in batch.columns.values()):
        return batch
    tokens = max(min(_DRY_TOKENS, shape[1], LARGE // vocabulary), 1)
    rows = max(min(_DRY_ROWS, LARGE // vocabulary // tokens), 1)
    row, start = 0, 0
    if padding.any():
        row, start = np.argwhere(padding)[0] - (0, tokens // 2)
    elif "labels" in batch.columns and (trained := batch.array("labels")[:_DRY_ROWS] != IGNORE).any():
        first, earliest = np.argwhere(trained.T)[0]
        row, start = 0 if earliest < rows else earliest, first - 2
    row, start = max(min(int(row), shape[0] - rows), 0), max(int(start), 0)
    values = {key: value[row : row + rows, start : start + tokens] for key, value in batch.values.items()}
    return batch_facts({key: value.contiguous() for key, value in values.items()}, batch.rows[row : row + rows])
