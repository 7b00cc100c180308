"""Tokens in the data have embedding rows that were never trained, and the embedding is frozen.

Why: a new row starts as the mean of the table or as noise. Under an adapter it stays that way, so the model cannot
tell new tokens apart or learn what they mean. A row counts as new if it lies beyond the checkpoint's vocabulary, or
belongs to an added token and is zero, the table's mean, or equal to the table's unused rows or to its neighbour's.

Example:
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig())

Fix:
    model = get_peft_model(model, LoraConfig(trainable_token_indices=new_ids))

Quiet for: an embedding that is trained in full, through `modules_to_save` or by an adapter; rows named in
`trainable_token_indices`; padding and image placeholders; new tokens that the data never uses.

Reports: https://github.com/axolotl-ai-cloud/axolotl/issues/1570, https://github.com/Code-kunkun/LamRA/issues/4
"""

from trainguard.checks.update.facts import FrozenTokens
from trainguard.core.remedies import remedy
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning")

_CAUSES = {
    "resized": "added after the checkpoint was saved",
    "mean": "still the mean of the table",
    "zero": "still zero",
    "shared": "equal to the row of another added token",
    "spare": "equal to the table's unused rows",
}


def judge(frozen: FrozenTokens, setup: Setup) -> Findings:
    ids = [i for i, _ in frozen.tokens[:KEPT]]
    texts = {i: setup.tokenizer.token(i) if setup.tokenizer else None for i in ids}
    named = [
        f"{texts[i]!r} (id {i}, {_CAUSES[cause]})" if texts.get(i) else f"id {i} ({_CAUSES[cause]})"
        for i, cause in frozen.tokens
    ]
    fix = "call model.get_input_embeddings().requires_grad_(True) before building the optimizer"
    if frozen.adapters:
        fix = (
            f"list every new token in the adapter's config, as in trainable_token_indices={ids}, or add "
            f"{frozen.table.rpartition('.')[2]!r} and the head to modules_to_save"
        )
    yield RULE.warning(
        f"the data uses tokens whose embedding rows are untrained and frozen, so they cannot be learnt: {some(named)}",
        fix=remedy(setup, "train new tokens", fix) if frozen.adapters else fix,
        rows=frozen.rows,
        location=frozen.table,
        evidence={"ids": ids, "tokens": list(texts.values()), "count": len(frozen.tokens)},
    )
