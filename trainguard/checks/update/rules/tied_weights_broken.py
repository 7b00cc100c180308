"""The config ties the embedding to the head, and the run trains them apart.

Why: the trained model then differs from the one that is shipped. Merging an adapter of either layer adds it to the
matrix that both use. Of two separate copies, Transformers 4 loads only one. Transformers 5 loads both, so copies are
only a note there; `tie_weights()` still drops one.

Example:
    LoraConfig(target_modules=["q_proj", "lm_head"])

Fix:
    LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)

Quiet for: models that declare the two untied, `trainable_token_indices`, copies that are frozen or tied again, and
copies in `modules_to_save` that the installed libraries keep. One adapter that both layers share is a note.

Reports: https://github.com/huggingface/transformers/issues/45127, https://github.com/huggingface/peft/pull/2972
"""

from trainguard.checks.update.facts import SplitTie
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note")


def judge(tie: SplitTie, setup: Setup) -> Findings:
    both = [path.rpartition(".")[2] for path in (tie.embedding, tie.head)]
    tied_copy = f"modules_to_save={both} with ensure_weight_tying=True"
    fix = f"take them out of target_modules and use {tied_copy}, or never merge this adapter"
    if tie.kind == "adapter":
        harm = f"an adapter changes {' and '.join(tie.changed)} separately, so merging it will change the other too"
    elif tie.kind == "shared adapter":
        harm = "one adapter serves both, so merging may add it to their matrix twice"
    elif tie.kind == "saved copy":
        if tie.survives:
            return
        harm = "modules_to_save trains them apart, so loading the merged model will overwrite the head"
        fix = f"use {tied_copy}, or set model.config.tie_word_embeddings = False before saving the merged model"
    else:
        loser = "the next tie_weights()" if tie.survives else "loading the saved model"
        harm = f"they are separate matrices that train apart, so {loser} will overwrite the head"
        fix = "call model.tie_weights() before training, or set model.config.tie_word_embeddings = False"
    yield RULE.finding(
        "note" if tie.survives or tie.kind == "shared adapter" else "warning",
        f"the config ties {tie.head} to {tie.embedding}, but {harm}",
        fix=fix,
        location=tie.head,
        evidence={"embedding": tie.embedding, "head": tie.head, "cause": tie.kind, "trained": list(tie.changed)},
    )
