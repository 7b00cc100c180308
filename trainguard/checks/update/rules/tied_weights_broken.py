"""The config ties the output head to the embedding, but the run trains them separately.

Why: the saved model then differs from the trained one. Merging an adapter on either layer adds it to the matrix that
both use. Of two separate copies, Transformers 4 loads only one. Transformers 5 loads both, so there copies are only a
note, although `tie_weights()` still discards one.

Example:
    LoraConfig(target_modules=["q_proj", "lm_head"])

Fix:
    LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)

Quiet for: models whose config does not tie the two, `trainable_token_indices`, copies that are frozen or tied again,
and copies in `modules_to_save` that the installed libraries keep. One adapter that both layers share is a note.

Reports: https://github.com/huggingface/transformers/issues/45127, https://github.com/huggingface/peft/pull/2972
"""

from trainguard.checks.update.facts.adapters import TiedWeights
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note")


def judge(tie: TiedWeights, setup: Setup) -> Findings:
    if tie.broken_by is None or (tie.broken_by == "saved copy" and tie.survives):
        return
    both = [path.rpartition(".")[2] for path in (tie.embedding, tie.head)]
    tied_copy = f"modules_to_save={both} with ensure_weight_tying=True"
    fix = f"Remove these layers from target_modules and use {tied_copy}, or never merge this adapter"
    if tie.broken_by == "adapter":
        harm = "Merging the adapter will change the model's output"
        cause = f"so merging the adapter on {' and '.join(tie.trained)} changes both layers"
    elif tie.broken_by == "shared adapter":
        harm, cause = "Merging may add the adapter to the same matrix twice", "and both layers share one adapter"
    elif tie.broken_by == "saved copy":
        harm = "Loading the merged model will overwrite the trained output head"
        cause = "but modules_to_save trains them separately"
        fix = f"Use {tied_copy}, or set model.config.tie_word_embeddings = False before saving the merged model"
    else:
        action = "The next call of tie_weights()" if tie.survives else "Loading the saved model"
        harm, cause = f"{action} will overwrite the trained output head", "but they are trained as separate matrices"
        fix = "Call model.tie_weights() before training, or set model.config.tie_word_embeddings = False"
    yield RULE.finding(
        "note" if tie.survives or tie.broken_by == "shared adapter" else "warning",
        f"{harm}: {tie.head} is tied to {tie.embedding} in the config, {cause}",
        fix=fix,
        location=tie.head,
        evidence={"embedding": tie.embedding, "head": tie.head, "cause": tie.broken_by, "trained": list(tie.trained)},
    )
