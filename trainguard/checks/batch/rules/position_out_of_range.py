"""A sequence is longer than the model's learned position embedding allows.

Why: the run fails at the first long row, with an index or shape error that mentions neither the length nor the limit.
RoBERTa takes `pad_token_id + 1` fewer tokens than its position embedding has rows, and prompt-tuning tokens use
positions too. In GRPO a prompt and its completion count together: `check` warns if the longest possible pair is too
long, and a run stops when an actual pair is.

Example:
    tokenizer(text)   # 1,300 tokens for GPT-2, which has 1,024 positions

Fix:
    tokenizer(text, truncation=True, max_length=1024)

Quiet for: rotary, ALiBi and relative positions, and packed rows whose `position_ids` restart.
"""

import numpy as np

from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no batch had sequences for a model with a position limit")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "position":
        yield RULE.not_applicable(RULE.otherwise)
        return
    virtual = setup.model.virtual_tokens
    max_tokens = index.limit - virtual
    has_position_ids = f"{index.batch.prefix(index.key)}position_ids" in index.batch.columns
    share = f" ({virtual} of them for prompt-tuning tokens)" if virtual else ""
    fix = f"Truncate or split the rows: tokenizer(..., truncation=True, max_length={max_tokens})"
    needs = f"the batch needs {index.value} positions{share}"
    if index.generated:
        prompt = index.batch.columns["input_ids"].shape[-1]
        needs = f"a prompt of {prompt} tokens and its completion need{'' if index.proven else ' up to'} {index.value}"
        needs += f" positions{share}"
        options = [f"set max_completion_length to {max_tokens - prompt} or less"] if prompt < max_tokens else []
        options += (
            [f"remove the prompts of over {max_tokens - index.generated} tokens"]
            if max_tokens > index.generated
            else []
        )
        fix = ", or ".join(options) or f"keep prompt length plus max_completion_length within {max_tokens} tokens"
        fix = fix[0].upper() + fix[1:]
        max_tokens -= index.generated
    elif setup.framework:
        fix = f"Set `{setup.framework.length_key}: {max_tokens}`, or less"
    elif has_position_ids:
        fix = f"Keep position_ids below {max_tokens}: restart them at each document, and truncate longer documents"
    yield RULE.finding(
        "error" if index.proven else "warning",
        f"Sequence {'is' if index.proven else 'may be'} too long for the model: {needs}, "
        f"but the position embedding has only {index.limit}",
        fix=fix,
        location=index.location,
        rows=_long_rows(index, max_tokens),
        evidence={"length": index.value, "positions": index.limit, "virtual_tokens": virtual},
    )


def _long_rows(index: IndexOutOfRange, max_tokens: int) -> tuple[int, ...]:
    batch = index.batch
    positions, mask_key = (batch.prefix(index.key) + name for name in ("position_ids", "attention_mask"))
    if positions in batch.columns:
        return batch.rows_at(positions, batch.array(positions) >= max_tokens) or batch.rows
    mask = batch.columns.get(mask_key)
    if mask is not None and len(mask.shape) == 2:
        lengths = np.count_nonzero(batch.mask(mask_key), axis=-1)
        return batch.rows_at(mask_key, lengths > max_tokens) or batch.rows
    return batch.rows
