"""A token id is negative, or too large for the embedding that looks it up.

Why: on a GPU this is a device-side assert that names no row and leaves the process unusable. A tensor-parallel
embedding silently returns zeros instead. The labels of a seq2seq model are checked too, as they become decoder inputs.
An id that trainguard cannot trace to the embedding is only a warning.

Example:
    tokenizer.add_special_tokens({"pad_token": "<pad>"})   # one id more than the embedding has rows

Fix:
    model.resize_token_embeddings(len(tokenizer))

Quiet for: placeholder ids that the model or the loss replaces before the lookup, embeddings that are larger than
`vocab_size`, and sharded weights.
"""

from trainguard.checks.batch.rules._where import locate, where_in_batch
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.remedies import for_missing_rows
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no batch had token ids for a known embedding")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "token":
        yield RULE.not_applicable(RULE.otherwise)
        return
    if not index.proven and index.value in setup.model.placeholder_ids:
        return
    rows, evidence = locate(index)
    token = setup.tokenizer.token(index.value) if setup.tokenizer else None
    cause, fix = _cause(index, setup)
    doubt = "" if index.proven else ". This is harmless if the model replaces the id before the lookup"
    yield RULE.finding(
        "error" if index.proven else "warning",
        f"Token id {index.value}{f' ({token!r})' if token else ''}{where_in_batch(evidence)} is out of range for an "
        f"embedding of {index.limit} rows: {cause}{doubt}",
        fix=fix,
        location=index.location,
        rows=rows,
        evidence={"id": index.value, "token": token, "embedding_rows": index.limit, **evidence},
    )


def _cause(index: IndexOutOfRange, setup: Setup) -> tuple[str, str]:
    value, tokenizer = index.value, setup.tokenizer
    if value == IGNORE:
        return (
            "the inputs were padded or masked with -100, which is only valid in labels",
            "Pad the inputs with tokenizer.pad_token_id, and write -100 only into a copy that is used as the labels",
        )
    if value < 0:
        return "token ids cannot be negative", "Replace the placeholder with a real token id before the model is called"
    if tokenizer is not None and value in tokenizer.added and tokenizer.size - len(tokenizer.added) <= index.limit:
        return (
            "the token was added to the tokenizer, but the embedding was not resized",
            for_missing_rows(setup, "Call model.resize_token_embeddings(len(tokenizer)) after adding tokens"),
        )
    if tokenizer is not None and value < tokenizer.size:
        return (
            f"the tokenizer has {tokenizer.size} tokens, so it probably belongs to another model",
            "Load the tokenizer from the model's checkpoint, or call model.resize_token_embeddings(len(tokenizer))",
        )
    return (
        "the data was probably tokenized with another model's tokenizer",
        "Tokenize the data again with this model's tokenizer. If you added tokens, "
        "call model.resize_token_embeddings(len(tokenizer))",
    )
