"""A token type id is beyond its table.

Why: BERT's tokenizer gives the second text of a pair type 1, and RoBERTa's table has a single row.

Example:
    BertTokenizer(question, context)   # for a model with type_vocab_size=1

Fix:
    tokenizer(question, context, return_token_type_ids=False)

Quiet for: models that ignore token types, or look them up in the token embedding as GPT-2 does.
"""

from trainguard.checks.batch.rules._where import locate, spot
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", otherwise="no batch had token_type_ids for a token type embedding")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "token type":
        return
    if not index.proven:
        yield RULE.skipped("token types could not be followed to their table")
        return
    rows, evidence = locate(index)
    yield RULE.error(
        f"token type {index.value}{spot(evidence)} is outside its table, which has {index.limit} row(s)",
        fix="use the model's own tokenizer, or drop the column: tokenizer(..., return_token_type_ids=False)",
        location=index.location,
        rows=rows,
        evidence={"id": index.value, "table_rows": index.limit, **evidence},
    )
