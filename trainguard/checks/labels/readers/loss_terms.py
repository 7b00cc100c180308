"""Infers from a real pass which target token each output was trained on, for any kind of loss.

A *term* is a softmax over the vocabulary, or a gather from the logits, in the loss's autograd graph. With hard targets,
the gradient that reaches a term has one peak in each row, at the target, and is zero for ignored rows. The gradient of
a regularizer has no such peak. The graph also shows how the logits were sliced, masked and flattened, which maps each
row back to its position in the ids that the embedding received. A loss without such a term may be fused, and is then
handled by `fused_terms.py`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn

from trainguard.checks.labels.readers.fused_terms import FusedTerm, Head, fused_targets
from trainguard.compat import models
from trainguard.compat.peft_ import stored_layer
from trainguard.compat.torch_ import graph
from trainguard.compat.torch_.tensors import is_plain
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.setup import ModelFacts
from trainguard.inspection.setup import named_heads, token_embeddings
from trainguard.inspection.source import running_modules
from trainguard.tracing.hooks import Hook

_MAX_NODES = 4096
_SOFTMAXES = ("LogSoftmax", "Softmax")
# Label smoothing takes the same share from every peak, and a teacher's probabilities vary from row to row.
_MIN_PEAK_SHARE, _MAX_PEAK_SPREAD = 0.5, 0.05


@dataclass
class Targets:
    """The targets that one head was trained on in one forward pass."""

    ids: np.ndarray
    """As the embedding received them."""
    targets: np.ndarray
    """For the output at each of those positions, or `IGNORE`."""
    extra_head: bool
    """Whether the model, or a language model inside it, declares a different layer as its head."""


@dataclass
class _Term:
    ids: np.ndarray
    positions: tuple[np.ndarray, np.ndarray]
    extra_head: bool
    peaks: torch.Tensor | None = None


class LossTerms:
    """Create it before the forward pass, call `follow` with the loss, and `read` after the backward pass.

    With `stand_in`, uniform logits replace the heads' outputs, so that the model needs no weights.
    """

    def __init__(self, model: nn.Module, facts: ModelFacts, *, stand_in: bool = False) -> None:
        self._virtual, self._stand_in = facts.virtual_tokens, stand_in
        self._lookups: list[tuple[int, np.ndarray]] = []
        self._terms: list[_Term] = []
        self._fused: list[FusedTerm] = []
        self._is_opaque = False
        self._bugs: list[Exception] = []
        self._extra_outputs: set[Any] = set()
        self._head_inputs: dict[Any, tuple[Any, int]] = {}
        """For the node of each stand-in: the node and output index of the head's input."""
        self.stand_ins: list[torch.Tensor] = []
        self.embeddings: list[torch.Tensor] = []
        """Where the graph begins after `record_hidden_states`."""
        modules = models.unscripted(model)
        tables = [module for module in modules if isinstance(module, nn.Embedding)]
        table = token_embeddings(model)[0] or max(tables, key=lambda table: table.num_embeddings, default=None)
        self._embedding = table
        self._widths = widths = {facts.vocabulary, getattr(table, "num_embeddings", None)}
        self._named = named_heads(model)
        heads = {m for m in modules if m in self._named or (isinstance(m, nn.Linear) and m.out_features in widths)}
        self._heads = [module for module in modules if module in heads]
        self.hooks = ExitStack()
        for head in heads:
            self.hooks.push(head.register_forward_hook(Hook(self._after_head, self._bugs)))
        if table is not None:
            self.hooks.push(table.register_forward_pre_hook(Hook(self._before_embedding, self._bugs)))

    def record_hidden_states(self) -> None:
        """Give a frozen model a graph, which shows the positions for which logits are computed."""
        if self._embedding is not None:
            self.hooks.push(self._embedding.register_forward_hook(Hook(self._with_graph, self._bugs)))

    def follow(self, loss: Any) -> None:
        self.hooks.close()
        nodes = graph.nodes(loss, stop_at=(*_SOFTMAXES, *graph.PRODUCTS)) if self._lookups else ()
        for node in islice(nodes, _MAX_NODES):
            if graph.kind(node) in (*_SOFTMAXES, "Gather"):
                self._add_term(node)
        if not self._terms:
            self._follow_fused(loss)

    @property
    def hides_its_targets(self) -> bool:
        """Whether the loss has an opaque function for which no trained position was seen."""
        return self._is_opaque and not any(term.used is not None and term.used.any() for term in self._fused)

    def read(self, ids: np.ndarray | None = None, labels: Sequence[np.ndarray] = ()) -> list[Targets]:
        """Terms that agree wherever both have a target, such as the chunks of one loss, are joined.

        `ids` and `labels` are the batch's, from which a fused loss may take its targets.
        """
        self.hooks.close()
        if self._bugs:
            raise self._bugs[0]
        found: list[Targets] = []
        for term in self._terms:
            if (targets := _hard_targets(term)) is None:
                continue
            for known in found:
                if known.ids is term.ids and _agree(known.targets, targets):
                    known.targets = np.where(targets == IGNORE, known.targets, targets)
                    break
            else:
                found.append(Targets(term.ids, targets, term.extra_head))
        return found or list(self._read_fused(ids, labels))

    def _read_fused(self, batch_ids: np.ndarray | None, labels: Sequence[np.ndarray]) -> Iterator[Targets]:
        for _, ids in self._lookups:
            if terms := [term for term in self._fused if term.ids is ids and term.used is not None]:
                batch_labels = labels if batch_ids is not None and np.array_equal(ids, batch_ids) else ()
                if found := fused_targets(terms, batch_labels, list(self._readable_heads())):
                    yield Targets(ids, *found)

    def _readable_heads(self) -> Iterator[Head]:
        """A model without a head may score its tokens with the embedding."""
        yield from (Head(None, width) for width in self._widths if width)
        for head in self._heads or filter(None, [self._embedding]):
            matrix = getattr(stored_layer(head), "weight", None)
            if type(matrix) is nn.Parameter and is_plain(matrix.data) and matrix.is_floating_point():
                yield from [Head(matrix.data, matrix.shape[1], self._is_extra(head))] if matrix.ndim == 2 else ()

    def _is_extra(self, head: nn.Module) -> bool:
        return bool(self._named) and not any(head in named.modules() for named in self._named)

    def _follow_fused(self, loss: Any) -> None:
        """Follow the graph to the first custom autograd functions that receive hidden states or logits."""
        ends: set[Any] = set()
        for node in islice(graph.nodes(loss, stop_at=(*_SOFTMAXES, *graph.PRODUCTS), ends=ends), _MAX_NODES):
            if not graph.is_opaque(node):
                continue
            for place, (source, output) in enumerate(node.next_functions):
                self._is_opaque = True
                if source is None or not self._lookups or len(shape := graph.output_shape(source, output)) < 2:
                    continue
                rows = np.indices([*shape[:-1], 1]).reshape(len(shape), -1)
                if rows.size and (term := self._trace_back(source, output, list(rows), may_be_hidden=True)):
                    self._fused.append(fused := FusedTerm(term.ids, term.positions, term.extra_head))
                    node.register_hook(Hook(partial(_note_gradient, fused, place), self._bugs))
                    ends.add(node)

    def _with_graph(self, table: nn.Module, args: Any, embeddings: torch.Tensor) -> torch.Tensor:
        self.embeddings.append(embeddings.detach().requires_grad_())
        return self.embeddings[-1].clone()  # A model may write into them, which a leaf does not allow.

    def _before_embedding(self, table: nn.Module, args: tuple[Any, ...]) -> None:
        # Loss code that embeds the ids itself may change the embeddings before the model gets them.
        if args and is_plain(args[0]) and args[0].ndim == 2 and len(list(running_modules())) > 1:
            self._lookups.append((graph.next_sequence_number(), np.array(args[0].tolist())))

    def _after_head(self, head: nn.Module, args: Any, logits: Any) -> Any:
        if not isinstance(logits, torch.Tensor):
            return None
        if self._stand_in and torch.is_grad_enabled():
            dtype = logits.dtype if self._is_extra(head) else None  # It may be an inner layer of the same width.
            self.stand_ins.append(torch.zeros(logits.shape, dtype=dtype, requires_grad=True))
            hidden, logits = next(iter(args), None), self.stand_ins[-1].clone()
            if isinstance(hidden, torch.Tensor) and hidden.grad_fn and hidden.shape[:-1] == logits.shape[:-1]:
                self._head_inputs[logits.grad_fn] = hidden.grad_fn, hidden.output_nr
        if self._is_extra(head):
            self._extra_outputs.add(logits.grad_fn)
        return logits if self._stand_in else None

    def _add_term(self, node: Any) -> None:
        shape, axis = graph.input_shape(node), graph.saved(node, "dim")
        if shape is None or len(shape) < 2:
            return
        if shape[axis] not in self._widths and shape[axis] <= self._lookups[0][1].max(initial=1):
            return  # The softmax of a router or a classifier.
        rows = np.indices([1 if place == axis % len(shape) else size for place, size in enumerate(shape)])
        source, output = node.next_functions[0]
        if term := self._trace_back(source, output, list(rows.reshape(len(shape), -1))):
            self._terms.append(term)
            if graph.kind(node) == "Gather":
                node.register_hook(Hook(lambda gradients, _: _note_peaks(term, axis, gradients), self._bugs))
            else:
                node.register_prehook(Hook(partial(_note_peaks, term, axis), self._bugs))

    def _trace_back(self, node: Any, output: int, at: list[np.ndarray], *, may_be_hidden: bool = False) -> _Term | None:
        """Follow the elements `at` these coordinates of the node's output back to the hidden states."""
        found, past_head, extra = None, False, False
        while node is not None and graph.kind(node) not in graph.MOVERS:
            extra |= node in self._extra_outputs
            shape = graph.output_shape(node, output)
            last = bisect_right(self._lookups, graph.sequence_number(node), key=itemgetter(0))
            ids = self._lookups[max(last - 1, 0)][1]
            matches = len(shape) == 3 and shape[:2] == (len(ids), ids.shape[1] + self._virtual)
            if matches and (found is None or not past_head):
                found = _Term(ids, (at[0], at[1] - self._virtual), extra)
            if node in self._head_inputs:
                (node, output), at, past_head = self._head_inputs[node], [*at[:-1], 0 * at[-1]], True
                continue
            is_head = graph.kind(node) in graph.PRODUCTS
            step = None if past_head and not graph.only_moves_elements(node) else graph.step_back(node, output, at)
            if step is None:
                return found if may_be_hidden or past_head or is_head or graph.is_opaque(node) else None
            (node, output, at), past_head = step, past_head or is_head
        return None


def _note_gradient(term: FusedTerm, place: int, gradients: tuple[torch.Tensor | None, ...], _: Any) -> None:
    term.note(gradients[place])


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(((first == second) | (first == IGNORE) | (second == IGNORE)).all())


def _note_peaks(term: _Term, axis: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
    if is_plain(gradient := gradients[0]) and gradient is not None:
        with torch.no_grad():
            total, low, high = gradient.sum(axis), gradient.min(axis), gradient.max(axis)
            peak, place = (torch.where(total < 0, lower, higher) for lower, higher in zip(low, high, strict=True))
            used = (low.values != 0) | (high.values != 0)
            term.peaks = torch.stack([place.float(), (peak / total).float(), used.float()]).flatten(1)


def _hard_targets(term: _Term) -> np.ndarray | None:
    if term.peaks is None:
        return None
    place, share, used = np.array(term.peaks.tolist())
    rows, columns = term.positions
    used = (used != 0) & (columns >= 0)
    if used.any() and not (share[used].min() > _MIN_PEAK_SHARE and np.ptp(share[used]) < _MAX_PEAK_SPREAD):
        return None
    targets = np.full(term.ids.shape, IGNORE)
    targets[rows[used], columns[used]] = place[used]
    return targets
