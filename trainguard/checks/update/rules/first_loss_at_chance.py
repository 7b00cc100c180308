"""A pretrained language model starts no better than a uniform guess.

Why: a model that has learned a language predicts text far better than the logarithm of its vocabulary. If it does not,
it is being given something else than it was trained on, or part of it was not loaded, and the run starts from nothing.

Example:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")

Fix: the finding names the cause that holds: another vocabulary than the checkpoint's, weights that were not loaded, a
changed config, an adapter that changes the model from the start, or else the rows themselves.

Quiet for: training from scratch, checkpoints of random weights, a new head, virtual tokens and resumed runs. Under loss
code of your own, the loss that the model returns is judged, and the rule is skipped if that is not trained on.

Reports: https://github.com/haotian-liu/LLaVA/issues/256, https://github.com/huggingface/transformers/issues/6513
"""

from math import log

from trainguard.checks.update.facts import OpeningLoss
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

# A model that knows nothing scatters a little to both sides of the uniform loss.
OF_CHANCE = 0.98
# With fewer tokens than there are bytes, a sound model is at chance on any new kind of text.
SMALL_VOCABULARY = 256

_CAUSES = ("label-shift", "padding-in-loss", "attention-mask-wrong", "new-tokens-frozen", "weights-not-loaded")

RULE = Rule(
    __name__, __doc__, "warning", "note", suppressed_by=(*_CAUSES, "loss-scaled-by-accumulation", "tied-weights-broken")
)


def judge(opening: OpeningLoss, setup: Setup) -> Findings:
    vocabulary = setup.model.vocabulary
    if vocabulary and min(opening.losses) >= OF_CHANCE * (chance := log(vocabulary)):
        losses = " and ".join(f"{loss:.2f}" for loss in opening.losses)
        cause, fix = _cause(opening)
        is_explained = opening.unloaded or opening.changed or opening.changing_adapter or not opening.own_tokenizer
        yield RULE.finding(
            "warning" if is_explained or vocabulary >= SMALL_VOCABULARY else "note",
            f"this pretrained model starts with losses of {losses}; "
            f"a uniform guess among its {vocabulary} tokens scores {chance:.2f}. {cause}",
            fix=fix,
            rows=opening.rows,
            evidence={"losses": list(opening.losses), "chance": chance},
        )


def _cause(opening: OpeningLoss) -> tuple[str, str]:
    if opening.own_tokenizer is False:
        return (
            "The tokenizer has another vocabulary than the checkpoint",
            "tokenize with the checkpoint's own tokenizer",
        )
    if opening.unloaded:
        cause = f"These weights were not loaded, and are random: {some(opening.unloaded)}"
        return cause, "load the checkpoint with its own config, and with the class that saved it"
    if opening.changed:
        return f"Its config differs from the checkpoint's in {some(opening.changed)}", "leave those as they were saved"
    if opening.changing_adapter:
        return "The adapter starts with random B matrices", "leave init_lora_weights at True"
    if opening.own_tokenizer:
        cause = "Its weights were loaded and the tokenizer is its own, so these rows are unlike the text that it knows"
        return cause, "decode these rows: they may have been tokenized earlier, by another tokenizer"
    cause = "Its weights were loaded, and there is no saved tokenizer to hold the run's against"
    return cause, "tokenize with the checkpoint's own tokenizer"
