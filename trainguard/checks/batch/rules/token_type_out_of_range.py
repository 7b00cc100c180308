"""A token type id is too large for the model's token type embedding.

Why: BERT's tokenizer gives the second text of a pair type 1, but RoBERTa's embedding has only type 0. The lookup fails
with an index error or a device-side assert.

Example:
    BertTokenizer(question, context)   # for a model with type_vocab_size=1

Fix:
    tokenizer(question, context, return_token_type_ids=False)

Quiet for: models that ignore token types, or look them up in the token embedding as GPT-2 does.
"""

from trainguard.checks.batch.rules._where import locate, where_in_batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", otherwise="no batch had token_type_ids for a token type embedding")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "token type":
        yield RULE.not_applicable(RULE.otherwise)
        return
    if not index.proven:
        yield RULE.skipped("token types could not be traced to their embedding")
        return
    rows, evidence = locate(index)
    yield RULE.error(
        f"Token type {index.value}{where_in_batch(evidence)} is out of range: "
        f"the model has type_vocab_size={index.limit}",
        fix="Use the model's tokenizer, or drop the column: tokenizer(..., return_token_type_ids=False)",
        location=index.location,
        rows=rows,
        evidence={"id": index.value, "table_rows": index.limit, **evidence},
    )
