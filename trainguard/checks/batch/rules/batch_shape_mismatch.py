"""Inputs, mask and labels disagree in shape, ids are floats, or a sequence is empty.

Why: most of these fail deep in the model with a message about sizes. A mask of the wrong length can also be cut or
padded silently.

Example:
    {"input_ids": pad(prompt + answer), "labels": pad(answer)}

Fix:
    {"input_ids": pad(prompt + answer), "labels": pad([-100] * len(prompt) + answer)}

Quiet for: seq2seq labels, labels that are cut to `logits_to_keep`, 4-D masks, multiple choice, flattened batches, audio
and image inputs, and any batch that a custom model or loss runs without raising. There it only warns if one of several
texts, such as `anchor_input_ids`, has a mask that is too short.
"""

import re

from trainguard.checks.batch.facts import AcceptedBatch
from trainguard.core.facts.batch import Batch, is_ids_key
from trainguard.core.facts.crash import Crash
from trainguard.core.findings import Finding
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning")

_ABOUT_SHAPES = re.compile(r"size|shape|dimension|length|index|indices|type", re.IGNORECASE)
_TEXT_KEYS = {"input_ids", "attention_mask", "labels", "token_type_ids", "position_ids"}


def judge(batch: Batch, setup: Setup) -> Findings:
    # Only Transformers' own models and losses are known to need these agreements.
    if setup.library_pass and (fault := _fault(batch, setup, crashed=False)):
        yield _finding(batch, *fault)


def judge_crash(crash: Crash, setup: Setup) -> Findings:
    judged = setup.library_pass and _fault(crash.batch, setup, crashed=False)
    prefixes = [crash.batch.prefix(key) for key in crash.batch.columns if is_ids_key(key)]
    faults = (_fault(crash.batch, setup, prefix, crashed=True) for prefix in sorted(prefixes, key=len))
    if not judged and _ABOUT_SHAPES.search(crash.error) and (fault := next(filter(None, faults), None)):
        yield _finding(crash.batch, f"{fault[0]}, and the step raised {crash.error}", fault[1])


def judge_taken(taken: AcceptedBatch, setup: Setup) -> Findings:
    """A loss that joins several texts pads their masks, and so hides the last tokens of one whose mask is short."""
    batch, excess = taken.batch, taken.batch.mask_excess()
    if "input_ids" in batch.columns or 0 not in excess.values():
        return
    for prefix in excess:
        mask, ids = (batch.columns[prefix + name].shape for name in ("attention_mask", "input_ids"))
        if 1 < mask[1] < ids[1] and "decoder" not in prefix:
            yield RULE.warning(
                f"{prefix}attention_mask has shape {mask} and {prefix}input_ids has shape {ids}, "
                "while another text of the batch has a mask for each token",
                fix=f"pad and truncate {prefix}attention_mask together with {prefix}input_ids",
                rows=batch.rows,
            )


def _finding(batch: Batch, message: str, fix: str) -> Finding:
    shapes = {key: list(column.shape) for key, column in batch.columns.items()}
    return RULE.error(message, fix=fix, rows=batch.rows, evidence={"shapes": shapes})


def _fault(batch: Batch, setup: Setup, prefix: str = "", *, crashed: bool) -> tuple[str, str] | None:
    columns, model, ids_key = batch.columns, setup.model, f"{prefix}input_ids"
    if (ids := columns.get(ids_key)) is None:
        return None
    shape = ids.shape
    if 0 in shape:
        return f"{ids_key} has shape {shape}, so the sequences are empty", "filter out rows without tokens"
    if not ids.integer:
        return f"{ids_key} holds floats, and an embedding needs integers", "build the ids with dtype=torch.long"
    text_only = columns.keys() <= _TEXT_KEYS
    for key in (f"{prefix}attention_mask", f"{prefix}token_type_ids", *([] if prefix else ["labels"])):
        if (column := columns.get(key)) is None or column.shape == shape or len(shape) != 2 or not column.shape:
            continue
        other = column.shape
        if key != "labels":
            wrong = len(other) == 2 and (text_only or crashed) and other != (1, shape[1])
        else:
            per_token = len(other) == 2 and column.integer and not (model.encoder_decoder or batch.shortens_logits)
            per_token &= bool(model.vocabulary and text_only) or (crashed and other[-1] not in (1, model.classes))
            wrong = per_token or (other[0] != shape[0] and (crashed or (text_only and shape[0] > 1)))
        if wrong:
            return (
                f"{key} has shape {other} and {ids_key} has shape {shape}",
                f"pad and truncate {key} together with {ids_key}" + (", padding with -100" if key == "labels" else ""),
            )
    return None
