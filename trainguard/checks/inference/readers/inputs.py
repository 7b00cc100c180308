"""Reads the prompts, pixels and audio of a call, beside those of the run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainguard.checks.inference.facts import Bounds, Media, Prompts, Scale
from trainguard.checks.inference.readers.calls import Seen
from trainguard.checks.inference.readers.prompt_format import decode
from trainguard.checks.inference.readers.subject import Subject
from trainguard.core.findings import NotApplicable, Unknown
from trainguard.records.outputs import as_array
from trainguard.records.prompts import media_moments
from trainguard.records.sections import Example, Moments

RULE = "inputs-not-as-trained"
MAX_ROWS, MAX_TOKENS = 8, 1 << 14
_SCALING = ("do_rescale", "do_normalize", "image_mean", "image_std", "sampling_rate")


def read_inputs(subject: Subject, seen: Seen) -> Iterator[Prompts | Bounds | Media | NotApplicable]:
    if not seen.continues:
        yield from read_prompts(subject, seen)
    yield from _bounds(subject, seen)
    yield from _media(subject, seen)
    why = "no record of the training inputs was found" if subject.tokens is None else "no input could be compared"
    yield Unknown(RULE, why)


def read_prompts(subject: Subject, seen: Seen) -> Iterator[Prompts]:
    facts, tokenizer = subject.facts, subject.tokenizer
    if seen.ids is None or tokenizer is None or (seen.ids.size > 2 and (seen.ids == seen.ids[0, 0]).all()):
        return
    pad = tokenizer.pad_token_id
    rows = [_without_padding(row, pad, seen)[:MAX_TOKENS] for row in seen.rows[:MAX_ROWS]]
    first = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.cls_token_id
    start = subject.tokens.prompt_start.ids if subject.tokens and subject.tokens.prompt_start else []
    is_doubled = start[:2] != [first, first] and any(row[:2].tolist() == [first, first] for row in rows)
    yield Prompts(
        seen.location,
        tuple(decode(tokenizer, row, facts) for row in rows),
        "encoder-decoder" if facts.encoder_decoder else "decoder" if facts.causal else "encoder",
        seen.generates,
        subject.prompt_format,
        decode(tokenizer, [first], facts) if is_doubled else None,
        _has_unmasked_padding(subject, seen, pad),
    )


def _without_padding(row: np.ndarray, pad: int | None, seen: Seen) -> np.ndarray:
    """Without a mask, several rows may be padded on either side. One pad token may also be a BOS or an EOS."""
    if seen.mask is not None or len(seen.rows) == 1 or not len(real := np.flatnonzero(row != pad)):
        return row
    return row[max(real[0] - 1, 0) : real[-1] + 2]


def _has_unmasked_padding(subject: Subject, seen: Seen, pad: int | None) -> bool:
    """`generate` makes the mask itself, unless the pad token is a stop token."""
    ids, facts = seen.ids, subject.facts
    has_mask = any("mask" in key for key in seen.tensors)
    if ids is None or pad is None or has_mask or ids.shape[1] < 2 or not facts.takes_mask:
        return False
    if facts.causal:
        is_inferred = (
            seen.generates and pad not in np.ravel(seen.options["eos_token_id"]) and seen.options["pad_token_id"] == pad
        )
        return bool((ids[:, :2] == pad).all(1).any()) and len(ids) > 1 and not is_inferred
    had_masks = any("attention_mask" in each.columns for each in subject.examples)
    # A single pad id may be content, unless it follows the token that ends the longest rows.
    is_padded = (ids[:, -1] == pad) & np.isin(ids[:, -2], [pad, *ids[:, -1]])
    return had_masks and facts.bidirectional and not seen.generates and bool(is_padded.any())


def _bounds(subject: Subject, seen: Seen) -> Iterator[Bounds]:
    """Only a library's model is known to look its inputs up unchanged, and only a table of positions has an end."""
    facts, ids = subject.facts, seen.ids
    if ids is None or facts.tokens is None or not (facts.stock and facts.library):
        return
    if len(beyond := np.setdiff1d(ids[ids >= facts.tokens.rows], list(facts.placeholder_ids))):
        yield Bounds(seen.location, "token", int(beyond[-1]), facts.tokens.rows)
    limit = facts.max_positions or 0
    is_learned = any(limit <= table.rows <= limit + 2 and "pos" in table.path for table in facts.other_tables)
    if is_learned and ids.shape[1] > limit and "position_ids" not in seen.tensors:
        data = subject.found.record.data if subject.found else None
        lengths = data.splits["train"].lengths if data and "train" in data.splits else None
        yield Bounds(seen.location, "position", ids.shape[1], limit, lengths.longest if lengths else None)


def _media(subject: Subject, seen: Seen) -> Iterator[Media]:
    recorded = subject.tokens.media if subject.tokens else {}
    given = {
        key: value for key, value in seen.tensors.items() if value.is_floating_point() or value.dtype is torch.uint8
    }
    for key, trained in recorded.items():
        if (tensor := given.get(key)) is None or tensor.ndim != len(trained.shape) + 1:
            continue
        arrays = [as_array(row) for row in tensor[:MAX_ROWS]]
        # A waveform is padded with zeros.
        rows = [Example({key: (np.trim_zeros(row, "b") if row.ndim == 1 else row)[None]}) for row in arrays]
        if (now := media_moments(rows).get(key)) is None:
            continue
        assert subject.tokens is not None
        settings: dict[str, Any] = next(iter(subject.tokens.processors.values()), {})
        floors = [float(each.columns[key].min()) for each in subject.examples if key in each.columns]
        scaling = tuple((name, settings[name]) for name in _SCALING if name in settings)
        yield Media(
            seen.location, key, "pixel" in key, _scale(trained), _scale(now), max(floors, default=None), scaling
        )


def _scale(moments: Moments) -> Scale:
    return Scale(moments.low, moments.high, moments.mean, moments.std, moments.step)
