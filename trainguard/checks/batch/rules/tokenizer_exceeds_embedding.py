"""The tokenizer can emit ids that the embedding has no rows for.

Why: the run goes well until the first row that contains such a token, which may be hours in.

Example:
    tokenizer.add_tokens(["<tool>"])

Fix:
    model.resize_token_embeddings(len(tokenizer))

Quiet for: a table that is padded larger than the tokenizer, and the model's own placeholder tokens.
"""

from trainguard.core.remedies import for_missing_rows
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")
_FIX = "call model.resize_token_embeddings(len(tokenizer)), or load the model's own tokenizer"


def judge(start: Setup, setup: Setup) -> Findings:
    tokenizer, model = setup.tokenizer, setup.model
    tables = [table for table in (model.tokens, model.decoder_tokens) if table is not None]
    if tokenizer is None or not tables:
        yield RULE.skipped("the run has no tokenizer" if tables else "the model names no token embedding")
        return
    table = max(tables, key=lambda candidate: candidate.rows)
    placeholders = model.placeholder_ids | tokenizer.placeholder_ids
    if beyond := [i for i in range(table.rows, tokenizer.size) if i not in placeholders]:
        tokens = [tokenizer.token(i) for i in beyond[:5]]
        yield RULE.warning(
            f"the tokenizer has {tokenizer.size} ids and the embedding {table.rows} rows, so the run fails at the "
            f"first use of {', '.join(map(repr, tokens))}{' or others' if len(beyond) > 5 else ''}",
            fix=for_missing_rows(setup, _FIX),
            location=table.path,
            evidence={"tokenizer_size": tokenizer.size, "embedding_rows": table.rows, "tokens": tokens},
        )
