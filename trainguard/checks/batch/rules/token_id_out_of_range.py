"""A token id is negative or beyond the rows of the embedding that looks it up.

Why: on a GPU this is a device-side assert that names no row and leaves the process unusable. A tensor-parallel
embedding returns zeros instead, silently. The labels of a seq2seq model count too, as they become decoder inputs.

Example:
    tokenizer.add_special_tokens({"pad_token": "<pad>"})   # one id more than the model has rows

Fix:
    model.resize_token_embeddings(len(tokenizer))

Quiet for: placeholder ids that the model or the loss swaps out before the lookup, tables larger than `vocab_size`,
and sharded weights. An id that cannot be followed to the table is only a warning.
"""

from trainguard.checks.batch.rules._where import locate, spot
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.remedies import for_missing_rows
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no batch had token ids for a known embedding")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "token" or (not index.proven and index.value in setup.model.placeholder_ids):
        return
    rows, evidence = locate(index)
    token = setup.tokenizer.token(index.value) if setup.tokenizer else None
    cause, fix = _cause(index, setup)
    doubt = "" if index.proven else " (unless the model swaps it out first, which could not be checked)"
    yield RULE.finding(
        "error" if index.proven else "warning",
        f"token id {index.value}{f' ({token!r})' if token else ''}{spot(evidence)} is outside the embedding, "
        f"which has {index.limit} rows{doubt}: {cause}",
        fix=fix,
        location=index.location,
        rows=rows,
        evidence={"id": index.value, "token": token, "embedding_rows": index.limit, **evidence},
    )


def _cause(index: IndexOutOfRange, setup: Setup) -> tuple[str, str]:
    value, tokenizer = index.value, setup.tokenizer
    if value == IGNORE:
        return (
            "-100 is the ignore index for labels, and was used to pad or mask the inputs",
            "pad the inputs with tokenizer.pad_token_id, and write -100 only into a copy that serves as the labels",
        )
    if value < 0:
        return "no id is negative", "replace the placeholder with a real token id before the model is called"
    if tokenizer is not None and value in tokenizer.added and tokenizer.size - len(tokenizer.added) <= index.limit:
        return (
            "the token was added to the tokenizer, and the model was not resized",
            for_missing_rows(setup, "call model.resize_token_embeddings(len(tokenizer)) after adding tokens"),
        )
    if tokenizer is not None and value < tokenizer.size:
        return (
            f"the tokenizer has {tokenizer.size} ids, so it is probably another model's",
            "load the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer))",
        )
    return (
        "the data was probably tokenized with another model's tokenizer",
        "tokenize it again with this model's tokenizer; if you added tokens, "
        "call model.resize_token_embeddings(len(tokenizer))",
    )
