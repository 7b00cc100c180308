"""Runs a batch of prime sizes through the model, and watches every reshape for an axis that moves.

A probe gives each axis a prime size that divides no size of the model, so the axis can be recognised in any shape.
A reshape keeps the order of elements, so an axis must have the same number of elements to its right before and after.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import isqrt, prod
from typing import Any

import torch
from torch import nn

from trainguard.checks.layout.facts.axes import LatentView, MixedAxes
from trainguard.checks.layout.readers.arguments import accepted, why_not_callable
from trainguard.checks.layout.readers.probe_batch import MEDIA
from trainguard.compat.models import has_weights, without_adapters
from trainguard.compat.ownership import is_library_model
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.facts.batch import Batch, is_labels_key
from trainguard.core.facts.forward import IllegalView
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Skipped
from trainguard.inspection.batch import copy_to
from trainguard.inspection.setup import module_paths
from trainguard.inspection.source import caller, running_modules
from trainguard.isolation.dry_run import NoResources, Unavailable, UserCodeError
from trainguard.probes.model_dry_run import ModelDryRun, Subject, Weights
from trainguard.tracing.mode import Call, Trace
from trainguard.tracing.views import RESHAPES, ViewTrace

RULE = "reshape-mixes-axes"
# 3 is left out, because fused QKV projections have an axis of that size.
_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_TEXT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "mm_token_type_ids")
_LARGE_MEDIA_ELEMENTS = 100_000
"""With an image or audio input of more elements, a pass on real weights is slow."""

_Outcome = tuple[list[MixedAxes], IllegalView | None]


class _AxisTrace(ViewTrace):
    def __init__(self, paths: Mapping[nn.Module, str], axes: dict[int, str]) -> None:
        super().__init__(paths)
        self._axes = axes
        # Relative position shifts deliberately swap the sequence length with one of these sizes.
        self._shifted = {k * p + d for p, axis in axes.items() if axis != "batch" for k in (1, 2) for d in (-1, 1)}
        self._merged: dict[int, set[tuple[int, ...]]] = {}
        self.mixed: list[MixedAxes] = []

    def after(self, call: Call) -> None:
        super().after(call)
        if call.name in RESHAPES and call.args and not self.mixed:
            self._follow(call.args[0], call.result)

    def _follow(self, tensor: torch.Tensor, result: torch.Tensor) -> None:
        before, after = tuple(tensor.shape), tuple(result.shape)
        if not tensor.is_floating_point() or tensor.dtype != result.dtype or 0 in before:
            return
        moved = [axis for prime, axis in self._axes.items() if _is_moved(before, after, prime)]
        if after == (*before[:-2], *before[:-3:-1]) and self._shifted & set(before[-2:]) and "batch" not in moved:
            return
        axis = moved[-1] if moved else self._unmerged_in_another_order(before, after)
        if axis is not None and (module := next(running_modules(), None)) is not None and _is_not_constant(tensor):
            shapes = _named(before, self._axes), _named(after, self._axes)
            self.mixed.append(MixedAxes(axis, self.paths.get(module), caller(), *shapes))

    def _unmerged_in_another_order(self, before: tuple[int, ...], after: tuple[int, ...]) -> str | None:
        """Detects tokens that are flattened batch-first and unflattened sequence-first, or the other way round."""
        apart_before, apart_after = (tuple(size for size in shape if size in self._axes) for shape in (before, after))
        if len(set(apart_before)) == 2 and prod(apart_before) in after:
            self._merged.setdefault(prod(apart_before), set()).add(apart_before)
        elif len(set(apart_after)) == 2 and prod(apart_after) in before:
            return None if apart_after in self._merged.get(prod(apart_after), {apart_after}) else "sequence"
        return None


def probe_axes(dry_run: ModelDryRun, batch: Batch, setup: Setup) -> list[Any]:
    """Raises `Unavailable` if the model does not run on the probe's batch."""
    if reason := why_not_callable(dry_run.model, batch.columns):
        raise Unavailable(reason)
    batch = _only(batch, accepted(dry_run.model, batch.columns))
    if not (setup.model.placeholder_ids and "input_ids" in batch.columns and _has_media(batch)):
        return _probe(dry_run, batch, setup)
    # A multimodal model also runs on the text alone.
    size = sum(prod(column.shape) for key, column in batch.columns.items() if key.startswith(MEDIA))
    if not (_is_stacked(batch) and size > _LARGE_MEDIA_ELEMENTS):
        try:
            return _probe(dry_run, batch, setup)
        except NoResources:
            raise
        except Unavailable:
            pass
    facts = _probe(dry_run, _text_of(batch, setup), setup)
    if not is_library_model(dry_run.model):
        facts.append(Skipped(RULE, "trainguard could test the model with text only, and not with images or audio"))
    return facts


def _probe(dry_run: ModelDryRun, batch: Batch, setup: Setup) -> list[Any]:
    main = next((shape for key, (shape, *_) in batch.columns.items() if shape and not is_labels_key(key)), None)
    if main is None or (sizes := _unused_primes(dry_run.model, batch, setup)) is None:
        raise Unavailable("no suitable shape for a test batch was found")
    rows, length, target = sizes
    axes = {rows: "batch"}
    if (ids := batch.columns.get("input_ids")) and not _has_media(batch):
        axes |= {length: "sequence"} | ({target: "target sequence"} if setup.model.encoder_decoder else {})
    elif _has_media(batch) and ids:
        length = ids.shape[-1]
    inputs = _candidate_inputs(batch, setup, rows, length, target)
    # Fake weights come first if real ones are absent, or would cost more than a training step.
    faithful = dry_run.smallest_faithful
    order: tuple[Weights, ...] = (*faithful, "fake")
    is_large = any(value.is_floating_point() and value.numel() > _LARGE_MEDIA_ELEMENTS for value in inputs[0].values())
    if is_large or not has_weights(dry_run.model):
        order = ("fake", *faithful)
    mixed, view = dry_run.run(partial(_trace, inputs, axes), *order)
    if mixed or view is None:
        return list(mixed)
    facts: list[Any] = [Skipped(RULE, "the forward pass on trainguard's test batch failed at an illegal view")]
    # If the view also fails for the run's batch, the real forward pass reports it.
    one_row, one_token = main[0] == 1, main[1:] == (1,)
    if one_row or one_token:
        inputs = _candidate_inputs(batch, setup, 1 if one_row else rows, 1 if one_token else length, target)
        if dry_run.run(partial(_trace, inputs, {}), *order)[1] is None:
            facts.insert(0, LatentView(view, "batch" if one_row else "sequence"))
    return facts


def _trace(calls: list[dict[str, Any]], axes: dict[int, str], subject: Subject) -> _Outcome:
    """Traces the first of the inputs that the model accepts."""
    for inputs in calls[:-1]:
        with suppress(UserCodeError):
            return _trace_call(inputs, axes, subject)
    return _trace_call(calls[-1], axes, subject)


def _trace_call(inputs: dict[str, Any], axes: dict[int, str], subject: Subject) -> _Outcome:
    listener, view = _AxisTrace(module_paths(subject.model), axes), None
    for module in subject.model.modules():
        if isinstance(getattr(module, "layerdrop", None), float):
            vars(module)["layerdrop"] = 0.0
    copies = copy_to(inputs)
    try:
        with torch.no_grad(), Trace(listener) as trace:
            subject.call(copies)
    except UserCodeError as error:
        if (view := listener.fact_for(error)) is None and not listener.mixed:
            raise
    if trace.bug is not None:
        raise trace.bug
    return listener.mixed, view


def _candidate_inputs(batch: Batch, setup: Setup, rows: int, length: int, target: int) -> list[dict[str, Any]]:
    """The inputs without the labels, and then with them, for a model that always computes its loss."""
    without_labels, with_labels = (_inputs(batch, setup, rows, length, target, for_loss=each) for each in (False, True))
    return [without_labels] if without_labels.keys() == with_labels.keys() else [without_labels, with_labels]


def _inputs(batch: Batch, setup: Setup, rows: int, length: int, target: int, *, for_loss: bool) -> dict[str, Any]:
    """The batch's columns, repeated or cut to the probe's sizes."""
    ids = batch.columns.get("input_ids")
    reshape_text = ids is not None and not _has_media(batch)
    size, is_stacked = _rows(batch), _is_stacked(batch)
    inputs: dict[str, Any] = {}
    for key, value in batch.values.items():
        seq2seq_target = setup.model.encoder_decoder and (key == "labels" or key.startswith("decoder_"))
        is_extra = ids is not None and key not in _TEXT_KEYS and value.shape == ids.shape  # Such as a completion mask.
        is_for_loss = (is_labels_key(key) or is_extra or not value.ndim) and not seq2seq_target
        if (is_for_loss and not for_loss) or key.startswith(("cu_seq", "seq_idx")):
            continue
        value = value.cpu()
        if not value.ndim:
            inputs[key] = value
            continue
        by_row = value.shape[0] == size and not is_stacked
        value = value[torch.arange(rows) % size] if by_row else value.repeat(rows, *[1] * (value.ndim - 1))
        if reshape_text and ids and value.ndim > 1 and (seq2seq_target or value.shape[-1] == ids.shape[-1]):
            if key.endswith("attention_mask") and value.ndim > len(ids.shape):
                continue
            wanted = target if seq2seq_target else length
            value = value[..., torch.arange(wanted) % value.shape[-1]]
            if key.endswith("attention_mask"):
                value = torch.ones_like(value)
            elif key == "position_ids":
                value = torch.arange(wanted).expand_as(value)
        inputs[key] = value
    return inputs


def _has_media(batch: Batch) -> bool:
    """Images and audio cannot be resized, and the placeholder tokens in the text must keep matching them."""
    return (
        _is_stacked(batch)
        or any(
            not column.integer and len(column.shape) > 2 and "mask" not in key for key, column in batch.columns.items()
        )
        or any(key.startswith("pixel_values") for key in batch.columns)
    )


def _is_stacked(batch: Batch) -> bool:
    """Whether the rows' images or patches share the first axis, so that only whole batches can be repeated."""
    shapes = [column.shape for key, column in batch.columns.items() if key.startswith(MEDIA) and column.shape]
    return any(shape[0] != _rows(batch) for shape in shapes)


def _rows(batch: Batch) -> int:
    columns = (batch.columns.get("input_ids"), *batch.columns.values())
    return next(column.shape[0] for column in columns if column and column.shape)


def _only(batch: Batch, keys: Sequence[str]) -> Batch:
    return replace(batch, columns={k: batch.columns[k] for k in keys}, values={k: batch.values[k] for k in keys})


def _text_of(batch: Batch, setup: Setup) -> Batch:
    """Without images and audio, and with a token of the text in place of each placeholder."""
    ids = batch.values["input_ids"].cpu()
    is_text = ~torch.isin(ids, torch.tensor(list(setup.model.placeholder_ids)))
    if not is_text.any():
        raise Unavailable("the batch holds no text")
    keys = [
        key
        for key, column in batch.columns.items()
        if column.shape == ids.shape or is_labels_key(key) or key.startswith("decoder_")
    ]
    text = _only(batch, [key for key in keys if not key.startswith((*MEDIA, "mm_"))])
    return replace(text, values={**text.values, "input_ids": ids.where(is_text, ids[is_text].max())})


def _unused_primes(model: nn.Module, batch: Batch, setup: Setup) -> tuple[int, int, int] | None:
    """Sizes for batch, sequence and target that divide none of the model's sizes."""
    taken = {
        size for parameter in model.parameters() if not nn.parameter.is_lazy(parameter) for size in parameter.shape
    }
    taken |= {size for column in batch.columns.values() if _has_media(batch) for size in column.shape[1:]}
    for key, column in batch.columns.items() if _is_stacked(batch) else ():
        if key.startswith(MEDIA) and column.integer:  # The sizes of the images, or of their grids of patches.
            taken |= set(batch.values[key].unique().tolist())
    config = getattr(without_adapters(model), "config", None)
    settings = [vars(module) for module in model.modules()] + [getattr(config, "__dict__", {})]
    taken |= {v for group in settings for k, v in group.items() if type(v) is int and not k.endswith(("_id", "_idx"))}
    # A larger number is a seed or a hash, not a size, and would make the choice random.
    free = [prime for prime in _PRIMES if not any(0 < size < 2**31 and size % prime == 0 for size in taken)]
    rows = next(iter(free), None)
    virtual = setup.model.virtual_tokens
    lengths = [p for p in free if p != rows and (rows is None or (p + virtual) % rows)]
    return None if rows is None or len(lengths) < 2 else (rows, lengths[0], lengths[1])


def _is_not_constant(tensor: torch.Tensor) -> bool:
    """A constant, such as a buffer of zeros, can be given any shape."""
    return not has_values(tensor) or bool((tensor != tensor.flatten()[0]).any())


def _trailing_counts(shape: Sequence[int], prime: int) -> set[int]:
    """How many elements may lie to the right of the axis. In a merged dimension, several counts are possible."""
    index = next(i for i, size in enumerate(shape) if size % prime == 0)
    rest, inner = shape[index] // prime, prod(shape[index + 1 :])
    small = [factor for factor in range(1, isqrt(rest) + 1) if rest % factor == 0]
    return {inner * factor for low in small for factor in (low, rest // low)}


def _is_moved(before: Sequence[int], after: Sequence[int], prime: int) -> bool:
    """Whether the reshape certainly moves the axis. One that occurs twice, as in attention scores, is not followed."""
    count = prod(before)
    if count == 0 or count % prime or count % prime**2 == 0:
        return False
    return not _trailing_counts(before, prime) & _trailing_counts(after, prime)


def _named(shape: Sequence[int], axes: dict[int, str]) -> tuple[str, ...]:
    def name(size: int) -> str:
        factors = [axis for prime, axis in axes.items() if size % prime == 0]
        rest = size // prod(prime for prime in axes if size % prime == 0)
        return "*".join([*factors, str(rest)] if rest > 1 or not factors else factors)

    return tuple(map(name, shape))
