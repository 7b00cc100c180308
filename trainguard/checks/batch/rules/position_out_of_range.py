"""A sequence is longer than the model's learned position table.

Why: the run fails at the first long row, with an index or shape error that mentions neither. RoBERTa's table holds
fewer tokens than it has rows, by the pad id plus one, and prompt-tuning tokens take positions too. Under GRPO a
prompt and its completion count together: `check` warns where the longest could overrun, and a run stops when one does.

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
        return
    virtual = setup.model.virtual_tokens
    room = index.limit - virtual
    given = f"{index.batch.prefix(index.key)}position_ids" in index.batch.columns
    share = f", {virtual} of them for prompt-tuning tokens," if virtual else ""
    fix = f"truncate or split rows to at most {room} tokens: tokenizer(..., truncation=True, max_length={room})"
    needs = f"the batch needs {index.value} positions{share}"
    if index.generated:
        prompt = index.batch.columns["input_ids"].shape[-1]
        needs = f"a prompt of {prompt} tokens and its completion need{'' if index.proven else ' up to'} {index.value}"
        needs += f" positions{share}"
        ways = [f"set max_completion_length to {room - prompt} or less"] if prompt < room else []
        ways += [f"remove the prompts of over {room - index.generated} tokens"] if room > index.generated else []
        fix = ", or ".join(ways) or f"shorten the prompts and max_completion_length to {room} tokens together"
        room -= index.generated
    elif setup.framework:
        fix = f"set `{setup.framework.length_key}: {room}`, or less"
    elif given:
        fix = f"keep position_ids below {room}, restarting them at each document"
    yield RULE.finding(
        "error" if index.proven else "warning",
        f"{needs} and the model's position table holds {index.limit}",
        fix=fix,
        location=index.location,
        rows=_long_rows(index, room),
        evidence={"length": index.value, "positions": index.limit, "virtual_tokens": virtual},
    )


def _long_rows(index: IndexOutOfRange, room: int) -> tuple[int, ...]:
    batch = index.batch
    positions, mask_key = (batch.prefix(index.key) + name for name in ("position_ids", "attention_mask"))
    if positions in batch.columns:
        return batch.rows_at(positions, batch.array(positions) >= room) or batch.rows
    mask = batch.columns.get(mask_key)
    if mask is not None and len(mask.shape) == 2:
        lengths = np.count_nonzero(batch.mask(mask_key), axis=-1)
        return batch.rows_at(mask_key, lengths > room) or batch.rows
    return batch.rows
