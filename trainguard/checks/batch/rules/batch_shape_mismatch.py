"""The inputs, the mask and the labels differ in shape, the ids are floats, or the sequences are empty.

Why: most of these faults fail deep inside the model, with a message about sizes. A mask of the wrong length can also be
truncated or padded silently.

Example:
    {"input_ids": pad(prompt + answer), "labels": pad(answer)}

Fix:
    {"input_ids": pad(prompt + answer), "labels": pad([-100] * len(prompt) + answer)}

Quiet for: seq2seq labels, labels that are shortened to `logits_to_keep`, 4-D masks, multiple choice, flattened batches,
audio and image inputs, and any batch that a custom model or loss runs without an exception. The one exception is a
warning, for a batch with several texts per row (such as `anchor_input_ids`) of which one has a mask that is too short.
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
    # Only the models and losses of Transformers are known to need matching shapes.
    if setup.library_pass and (fault := _fault(batch, setup, crashed=False)):
        yield _finding(batch, *fault)


def judge_crash(crash: Crash, setup: Setup) -> Findings:
    judged = setup.library_pass and _fault(crash.batch, setup, crashed=False)
    prefixes = [crash.batch.prefix(key) for key in crash.batch.columns if is_ids_key(key)]
    faults = (_fault(crash.batch, setup, prefix, crashed=True) for prefix in sorted(prefixes, key=len))
    if not judged and _ABOUT_SHAPES.search(crash.error) and (fault := next(filter(None, faults), None)):
        yield _finding(crash.batch, f"{fault[0]}. The step raised {crash.error}", fault[1])


def judge_accepted(accepted: AcceptedBatch, setup: Setup) -> Findings:
    """A loss that concatenates several texts pads their masks, which hides the last tokens of a short mask's text."""
    batch, excess = accepted.batch, accepted.batch.mask_excess()
    if "input_ids" in batch.columns or 0 not in excess.values():
        return
    for prefix in excess:
        mask, ids = (batch.columns[prefix + name].shape for name in ("attention_mask", "input_ids"))
        if 1 < mask[1] < ids[1] and "decoder" not in prefix:
            yield RULE.warning(
                f"The attention mask is too short, so the last tokens may be ignored: {prefix}attention_mask has shape "
                f"{mask} and {prefix}input_ids has shape {ids}",
                fix=f"Pad and truncate {prefix}attention_mask together with {prefix}input_ids in the collator",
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
        return f"The sequences are empty: {ids_key} has shape {shape}", "Filter out the rows that have no tokens"
    if not ids.integer:
        return f"{ids_key} holds floats, but an embedding needs integers", "Build the ids with dtype=torch.long"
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
                f"Shapes do not match: {key} has shape {other} and {ids_key} has shape {shape}",
                f"Pad and truncate {key} together with {ids_key} in the collator"
                + (", using -100 for positions that have no label" if key == "labels" else ""),
            )
    return None
