"""The tokenizer has more tokens than the model's embedding has rows.

Why: training works until the first row that contains one of the extra tokens, which may be hours into the run.

Example:
    tokenizer.add_tokens(["<tool>"])

Fix:
    model.resize_token_embeddings(len(tokenizer))

Quiet for: an embedding that is larger than the vocabulary, and the model's image or audio placeholder tokens.
"""

from trainguard.core.remedies import for_missing_rows
from trainguard.core.rule import Findings, Need, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", needs=(Need(lambda setup: setup.tokenizer, "the run has no tokenizer"),))
_FIX = "Call model.resize_token_embeddings(len(tokenizer)), or load the tokenizer from the model's checkpoint"


def judge(start: Setup, setup: Setup) -> Findings:
    tokenizer, model = setup.tokenizer, setup.model
    embeddings = [embedding for embedding in (model.tokens, model.decoder_tokens) if embedding is not None]
    if tokenizer is None or not embeddings:
        yield RULE.skipped("the model's token embedding could not be found")
        return
    embedding = max(embeddings, key=lambda candidate: candidate.rows)
    placeholders = model.placeholder_ids | tokenizer.placeholder_ids
    if beyond := [i for i in range(embedding.rows, tokenizer.size) if i not in placeholders]:
        tokens = [tokenizer.token(i) for i in beyond[:5]]
        examples = ", ".join(map(repr, tokens)) + (" or others" if len(beyond) > 5 else "")
        yield RULE.warning(
            f"The tokenizer is larger than the embedding: {tokenizer.size} tokens but {embedding.rows} rows. "
            f"Training will fail at the first use of {examples}",
            fix=for_missing_rows(setup, _FIX),
            location=embedding.path,
            evidence={"tokenizer_size": tokenizer.size, "embedding_rows": embedding.rows, "tokens": tokens},
        )
