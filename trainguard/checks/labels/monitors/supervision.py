"""Observes which tokens the model is trained on.

For the first few batches, the targets are measured on the loss that actually runs. If they equal the batch's labels,
the labels are used from then on. A fused loss from TRL, Liger or Unsloth that is not measured is assumed to shift the
labels by one.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainguard.checks.labels.facts import Alignment, AllDataSeen
from trainguard.checks.labels.monitors.samples import SampleCollector
from trainguard.checks.labels.readers.dry_run_targets import cropped, measure_targets
from trainguard.checks.labels.readers.loss_terms import LossTerms, Targets
from trainguard.checks.monitor import DONE, ModelCall, Monitor
from trainguard.compat.parallelism import sequence_ranks
from trainguard.compat.torch_ import graph
from trainguard.core.catalogue import error_that_may_break_a_pass
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.core.facts.supervision import Supervision
from trainguard.core.wording import fix_first
from trainguard.inspection import supervision as read
from trainguard.inspection.batch import copy_to
from trainguard.inspection.setup import trains_added_parts
from trainguard.isolation.dry_run import Unavailable

# Measuring a loss reads from the device, so a loss that builds its targets itself is measured for a few batches only.
MEASURED_BATCHES = 4
_MIN_TARGETS = 8
# Above this share of matching tokens, the targets count as the inputs at that offset.
_MIN_MATCH = 0.9
_NO_TARGETS = (
    "the loss's target tokens could not be found; that is expected for a loss without them, as in distillation"
)


class SupervisionMonitor(Monitor):
    facts = (Supervision, Alignment)

    def prepare(self) -> None:
        self._model = model = self.setup.model
        self._custom_loss = not model.stock or model.own_loss or bool(self.setup.custom_loss)
        self._shifts_by_one = self.setup.fused_loss or (
            model.fuses_loss and not (self._custom_loss or self.setup.label_smoothing)
        )
        self._follows_labels = not self._custom_loss
        self._loss_shift: int | None = None
        self._measures_left = MEASURED_BATCHES if model.causal or not model.stock else 0
        self._padding_unmeasured = self._custom_loss or model.fuses_loss
        """Labels on padding would be a finding, but a loss may ignore them, as Unsloth's does with images."""
        self._ignores_padding = False
        self._loss_unknown = False
        """The loss could not be measured, so the labels are judged only while they are all -100."""
        self._sharded = self.live and sequence_ranks(self.run.accelerator) > 1
        self._judged = self._rows = 0
        self._model_loss_node: Any = None
        self._waiting: dict[int, Batch] = {}
        """The batches still to be measured, by number. They are copies, since the pass may modify a batch in place."""
        self._measured: set[int] = set()
        self._terms: tuple[LossTerms, Batch] | None = None
        self._samples = SampleCollector(
            self.reporter.report, self.setup, self.reporter.settings.options, live=self.live
        )
        if self.setup.generates:
            self._measures_left, self._padding_unmeasured = 0, False
        if not model.causal or self.setup.generates:
            self.reporter.not_applicable("the model is not trained on next-token prediction", Alignment)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        ids = batch.columns.get("input_ids")
        if not batch.sampled or ids is None or len(ids.shape) != 2 or ids.high is None:
            if batch.number == 1 and self._model.causal:
                self.skip("the batch has no input_ids of shape (rows, tokens)", Alignment)
            return None
        padding = self._padding_unmeasured and self._follows_labels and self._trained_padding(batch).any()
        if self._measures_left or padding:
            self._measures_left -= bool(self._measures_left)
            if self.setup.fused_loss and read.from_completion_mask(batch):
                self._measures_left, self._padding_unmeasured = 0, False
                self.reporter.not_applicable("TRL's built-in loss takes its targets from the inputs", Alignment)
            elif self._shifts_by_one and not (self.run.traceable and (padding or self._model.fuses_loss)):
                self._learn(batch, read.assumed_targets(batch))
            elif self.run.traceable:
                self._waiting[batch.number] = replace(batch, values=copy_to(read.text_columns(batch)))
                self._measured.add(batch.number)
            else:
                self._measure_in_dry_run(inputs, batch)
        return None if self._measures_left or self._padding_unmeasured else DONE

    def sample(self, batch: Batch) -> None:
        if batch.number not in self._measured and not read.was_cut_in_place(batch):
            self._judge(batch, None)

    def forward(self, batch: Batch) -> Any:
        if self._terms is not None:  # The last pass had no backward pass that could be seen.
            self.after_backward()
        if batch.number in self._waiting:
            self._terms = LossTerms(self.run.dry_run.model, self._model), self._waiting.pop(batch.number)
        return self._done_if_idle()

    def called(self, call: ModelCall) -> None:
        labels = call.inputs.get("labels") if isinstance(call.inputs, Mapping) else None
        if (
            self._model.stock
            and not self._model.causal
            and labels is not None
            and call.arguments.get("labels") is labels
        ):
            self._model_loss_node = getattr(getattr(call.output, "loss", None), "grad_fn", None)

    def loss(self, loss: Any, batch: Batch) -> Any:
        if (node := self._model_loss_node) is not None:  # A loop that uses the model's built-in loss trains its labels.
            self._follows_labels |= node in graph.nodes(loss, stop_at=graph.PRODUCTS)
            self._model_loss_node = None
        if self._terms is not None:
            self._terms[0].follow(loss)
        return self._done_if_idle()

    def after_backward(self) -> Any:
        if self._terms is not None:
            (terms, batch), self._terms = self._terms, None
            found = terms.read(*self._sources(batch))
            self._loss_unknown = not found and terms.hides_its_targets
            self._judge(batch, self._learn_from_terms(batch, found))
        return self._done_if_idle()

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

    def _done_if_idle(self) -> Any:
        return None if self._measures_left or self._padding_unmeasured or self._waiting or self._terms else DONE

    def _learn_from_terms(self, batch: Batch, terms: list[Targets]) -> np.ndarray | None:
        """Returns the targets at the batch's positions, if the model received the batch's ids unchanged."""
        aligned = [(read.align(term.ids, term.targets, batch.rows), term) for term in terms]
        if not aligned:
            return self._learn(batch, read.assumed_targets(batch) if self._shifts_by_one else None)
        alignment, term = max(aligned, key=lambda pair: (pair[0].matches[1] > _MIN_MATCH, pair[0].targets))
        self.reporter.checked(Alignment)
        # With several heads, or one beside the LM head, each may predict a different offset.
        judged = not (term.extra_head and self.setup.model.vocabulary)
        judged &= sum(other.ids is term.ids for other in terms) == 1
        added = alignment.matches[2] > _MIN_MATCH and (term.extra_head or trains_added_parts(self.run.dry_run.model))
        ids, width = batch.array("input_ids"), term.ids.shape[1]
        shared = self.run.sync.ranks.size > 1 and _has_labels_beyond(batch, width)
        if np.array_equal(ids[:, :width], term.ids) and not shared:
            targets = np.pad(term.targets, ((0, 0), (0, ids.shape[1] - width)), constant_values=IGNORE)
            return self._learn(batch, targets, judged=judged, added_head=added)
        if judged:
            self.emit(replace(alignment, added_head=added))
        # If the pass took only part of each row, all that can be compared with the labels is that it has no target.
        empty = width < ids.shape[1] and not (alignment.targets or read.has_target(batch))
        self._follows_labels = empty or (self._follows_labels and not self._custom_loss)
        return None

    def _learn(
        self, batch: Batch, targets: np.ndarray | None, *, judged: bool = True, added_head: bool = False
    ) -> np.ndarray | None:
        if targets is None:
            self._measures_left, self._padding_unmeasured = 0, False
            self._follows_labels &= not self._custom_loss
            if self._model.causal:
                cause = error_that_may_break_a_pass(self.reporter.report.findings)
                self.skip(fix_first(cause) if cause else _NO_TARGETS, Alignment)
            return None
        shift, padding = read.loss_shift(batch, targets), self._trained_padding(batch)
        if shift is None and read.loss_shift(batch, targets, padding) == 1:
            shift, self._ignores_padding = 1, True
        alignment = read.align(batch.array("input_ids"), targets, batch.rows, shift)
        if judged:
            self.emit(replace(alignment, added_head=added_head))
        if alignment.loss_shift is None or _collator_shift(alignment) > 1:
            self._follows_labels &= not self._custom_loss
            self._padding_unmeasured &= bool(self._measures_left)
            return targets
        self._follows_labels = True
        self._padding_unmeasured &= not padding.any()
        if alignment.targets >= _MIN_TARGETS:
            self._measures_left = 0
            self._adopt_shift(alignment)
        elif self._model.causal and alignment.matches == (0, 0, 1) and _collator_shift(alignment) == 1:
            self._loss_shift = 0  # Too few targets for a finding, but the other label rules must not misread them.
        return targets

    def _adopt_shift(self, alignment: Alignment) -> None:
        same, following, after_next = alignment.matches
        self._loss_shift = alignment.loss_shift
        if max(following, after_next) > _MIN_MATCH:
            self._model = replace(self._model, causal=True)
        elif same <= _MIN_MATCH and alignment.loss_shift == 0:
            self._model = replace(self._model, causal=False)  # Some models that can generate are trained by MLM.
        # Labels that are shifted twice, or not at all, still mark the tokens that were meant.
        if self._model.causal and following < max(same, after_next):
            self._loss_shift = 0 if _collator_shift(alignment) > 0 else 1

    def _judge(self, batch: Batch, targets: np.ndarray | None) -> None:
        self._judged += 1
        supervision = self._supervision(batch, targets)
        self._sharded = self._sharded or read.shows_cut(batch)
        supervision.cut = self._sharded or (read.could_be_cut(batch) and not read.has_target(batch))
        supervision.rows_before = self._rows
        self._rows += next((column.shape[0] for column in batch.columns.values() if column.shape), 1)
        self._samples.take(supervision, self.reporter.emit_and_get_findings(supervision))

    def _supervision(self, batch: Batch, targets: np.ndarray | None) -> Supervision:
        if self.setup.generates:
            return replace(read.read_inputs(batch), kind="prompts")
        if self.setup.fused_loss and self._model.causal and (answers := read.from_completion_mask(batch)):
            return answers
        if self.setup.fused_loss and self._model.classes == 1 and "labels" not in batch.columns:  # A reward model.
            return replace(read.read_inputs(batch), kind="rows")
        self._loss_unknown = self._loss_unknown and not read.has_target(batch)
        if self._follows_labels or self._loss_unknown:
            labelled = read.from_labels(batch, self._model, self._loss_shift)
            if self._ignores_padding and labelled.trained is not None:
                labelled.trained &= ~self._trained_padding(batch)
            if labelled.trained is not None or targets is None:  # Labels shortened with the logits are no use.
                return labelled
        if (
            targets is not None
            and self._model.causal
            and read.align(batch.array("input_ids"), targets).matches[1] > _MIN_MATCH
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
        small, terms = cropped(batch, self._trained_padding(batch), self._model.vocabulary or 1), []
        if self.trainer is not None or self.run.dry_run.loop_loss is not None:
            try:
                dry_run = self.run.dry_run
                values = inputs if small is batch and isinstance(inputs, Mapping) else small.values
                terms = dry_run.run(
                    partial(measure_targets, self._model, copy_to(values), self._sources(small)),
                    *dry_run.cheapest(small),
                )
            except Unavailable:
                self._loss_unknown = self._judged == 0  # The real pass reports whatever is wrong with the batch.
        self._learn_from_terms(small, terms)


def _collator_shift(alignment: Alignment) -> int:
    """By how many positions the collator has shifted the labels. 0 where the targets are not the input tokens."""
    best = max(alignment.matches)
    return alignment.matches.index(best) - (alignment.loss_shift or 0) if best > _MIN_MATCH else 0


def _has_labels_beyond(batch: Batch, width: int) -> bool:
    """Whether a pass over the first `width` tokens leaves targets to other ranks, as under context parallelism."""
    labels = batch.columns.get("labels")
    if labels is None or labels.high is None or len(labels.shape) != 2:
        return False
    return bool((batch.array("labels")[:, width + 1 :] != IGNORE).any())
