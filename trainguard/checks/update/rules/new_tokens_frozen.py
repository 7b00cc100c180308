"""The data uses tokens whose embedding rows were never trained, and the embedding is frozen.

Why: a new row starts as the mean of the embedding or as noise. With an adapter it stays that way, so the model cannot
distinguish the new tokens or learn what they mean.

A row counts as untrained if it lies beyond the checkpoint's vocabulary. The row of an added token also counts if it is
within 10% of the embedding's mean, or within 1% of zero, of the last unused row or of the next added token's row.
These are shares of a typical row's distance from the mean.

Example:
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig())

Fix:
    model = get_peft_model(model, LoraConfig(trainable_token_indices=new_ids))

Quiet for: an embedding that is trained in full, through `modules_to_save` or by an adapter; rows named in
`trainable_token_indices`; padding and image placeholders; new tokens that the data never uses.

Reports: https://github.com/axolotl-ai-cloud/axolotl/issues/1570, https://github.com/Code-kunkun/LamRA/issues/4
"""

from trainguard.checks.update.facts.adapters import FrozenTokens
from trainguard.core.remedies import remedy
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning")

_SIGNS = {
    "resized": "added after the checkpoint was saved",
    "mean": "still the mean of the embedding",
    "zero": "still zero",
    "shared": "equal to the row of another added token",
    "spare": "equal to the embedding's unused rows",
}


def judge(frozen: FrozenTokens, setup: Setup) -> Findings:
    if not frozen.tokens:
        return
    ids = [i for i, _ in frozen.tokens[:KEPT]]
    texts = {i: setup.tokenizer.token(i) if setup.tokenizer else None for i in ids}
    named = [
        f"{texts[i]!r} (id {i}, {_SIGNS[sign]})" if texts.get(i) else f"id {i} ({_SIGNS[sign]})"
        for i, sign in frozen.tokens
    ]
    fix = "Call model.get_input_embeddings().requires_grad_(True) before building the optimizer"
    if frozen.adapters:
        fix = (
            f"List every new token in the adapter's config, as in trainable_token_indices={ids}, or add "
            f"{frozen.embedding.rpartition('.')[2]!r} and the output head to modules_to_save"
        )
    yield RULE.warning(
        f"The model cannot learn tokens that the data uses, because their embedding rows are untrained and frozen: "
        f"{some(named)}" + ". The dataset rows listed are from the first batch with such a token" * bool(frozen.rows),
        fix=remedy(setup, "train new tokens", fix) if frozen.adapters else fix,
        rows=frozen.rows,
        location=frozen.embedding,
        evidence={"ids": ids, "tokens": list(texts.values()), "count": len(frozen.tokens)},
    )
