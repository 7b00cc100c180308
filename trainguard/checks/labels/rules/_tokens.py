"""Shared by the label rules: special tokens, padding, and quoting tokens in a message."""

import numpy as np

from trainguard.core.facts.setup import Setup
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.findings import Skipped, Unknown
from trainguard.core.rule import Need, Rule

_CONTEXT_TOKENS = 6
FIRST_ROWS = 64

HAS_TOKENIZER = Need(lambda setup: setup.tokenizer, "there is no tokenizer")
NO_SUCH_TARGETS = "it checks another kind of labels than this task has"


def pad_id(setup: Setup) -> int | None:
    from_tokenizer = setup.tokenizer.pad_id if setup.tokenizer else None
    return setup.model.pad_id if from_tokenizer is None else from_tokenizer


def stop_ids(setup: Setup) -> frozenset[int]:
    """From the generation config, the tokenizer and the chat template."""
    return setup.model.stop_ids | (setup.tokenizer.stop_ids if setup.tokenizer else frozenset())


def trailing(flags: np.ndarray) -> np.ndarray:
    """For each row, how many true values it ends with."""
    return run_length(flags[:, ::-1])


def is_packed(supervision: Supervision) -> bool:
    columns = supervision.batch.columns
    if "position_ids" in columns and supervision.mask is None:
        return True
    return any(key.startswith("cu_seq") or key == "seq_idx" for key in columns)


def quote(setup: Setup, ids: np.ndarray | tuple[int, ...]) -> str:
    values = [int(value) for value in ids if value >= 0]
    return repr(setup.tokenizer.decode(values)) if setup.tokenizer else str(values)


def quote_around(setup: Setup, row: np.ndarray, position: int) -> str:
    return quote(setup, row[max(position - _CONTEXT_TOKENS, 0) : position + _CONTEXT_TOKENS // 2])


def describe_token(setup: Setup, token_id: int) -> str:
    token = setup.tokenizer.token(token_id) if setup.tokenizer else None
    return f"{token!r} (id {token_id})" if token else f"id {token_id}"


def without_targets(rule: Rule, supervision: Supervision) -> Skipped:
    """For a batch in which a rule does not find the kind of target that it judges."""
    if supervision.kind == "unknown" and supervision.ids is not None:
        return Unknown(rule.id, "which tokens the loss trains is not known")
    return rule.not_applicable(NO_SUCH_TARGETS)


def text_rows(supervision: Supervision) -> list[np.ndarray]:
    """Without padding: a decoder's labels, or else the inputs."""
    if supervision.kind == "seq2seq" and "labels" in supervision.batch.columns:
        return [row[row >= 0] for row in supervision.batch.array("labels")]
    return (
        []
        if supervision.ids is None
        else [row[real] for row, real in zip(supervision.ids, supervision.real, strict=True)]
    )


def is_past_first_rows(supervision: Supervision) -> bool:
    """Enough for a fault that most rows have. A custom loop's first batches come before its loss has been measured."""
    return supervision.rows_before >= FIRST_ROWS and supervision.batch.number > 3
