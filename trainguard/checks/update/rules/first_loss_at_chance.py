"""A pretrained language model starts with a loss no better than random guessing.

Why: a pretrained model predicts text with a loss far below the logarithm of its vocabulary size. If it does not, its
input differs from what it was trained on, or part of it was not loaded, and the run effectively starts from scratch.

It is reported at step 2, if both losses reach 98% of the loss of a uniform guess. With fewer than 256 tokens in the
vocabulary, the checkpoint's tokenizer and no other cause, it is a note. It needs Trainer, transformers 5 and an output
head that `from_pretrained` loaded. A checkpoint counts as pretrained if the weights of one of its last norm layers
have a standard deviation above 0.02.

Example:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")

Fix: the finding names the cause: a tokenizer with a different vocabulary, weights that were not loaded, a changed
config, an adapter that changes the output from the start, or else the rows themselves.

Quiet for: training from scratch, checkpoints of random weights, a new head, virtual tokens and resumed runs; answers of
at most 8 tokens, such as labels, unless a cause is known. With a custom `compute_loss` or `training_step`, the loss
that the model returns is used. The rule is then skipped if the training loss is not computed from it, if the model gets
different ids or labels than the batch has, or if the model is compiled.

Reports: https://github.com/haotian-liu/LLaVA/issues/256, https://github.com/huggingface/transformers/issues/6513
"""

from math import inf, log

from trainguard.checks.update.facts.losses import FirstLosses
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

# The loss of an untrained model varies a little on both sides of the uniform loss.
MIN_SHARE_OF_CHANCE = 0.98
# With fewer tokens than there are bytes, a healthy model is at chance on any new kind of text.
SMALL_VOCABULARY = 256
# A chat model does not expect a label and a stop token as an answer, and gives them a loss above chance.
MAX_LABEL_TOKENS = 8

_CAUSES = (
    *("label-shift", "padding-in-loss", "attention-mask-wrong", "new-tokens-frozen", "weights-not-loaded"),
    *("loss-scaled-by-accumulation", "tied-weights-broken"),
)
_LOAD_TOKENIZER = "Load the tokenizer from the same checkpoint as the model"

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "note",
    otherwise="the run does not start with two steps of a pretrained language model",
    suppressed_by=_CAUSES,
)


def judge(first: FirstLosses, setup: Setup) -> Findings:
    vocabulary = setup.model.vocabulary
    if vocabulary and min(first.losses) >= MIN_SHARE_OF_CHANCE * (chance := log(vocabulary)):
        losses = " and ".join(f"{loss:.2f}" for loss in first.losses)
        cause, fix = _cause(first)
        has_cause = first.unloaded or first.changed_keys or first.random_adapter or first.tokenizer_matches is False
        if not has_cause and (first.answer_tokens or inf) <= MAX_LABEL_TOKENS:
            return
        is_explained = has_cause or first.tokenizer_matches is None
        yield RULE.finding(
            "warning" if is_explained or vocabulary >= SMALL_VOCABULARY else "note",
            f"The pretrained model does no better than random guessing: its first losses are {losses}, and a uniform "
            f"guess over its {vocabulary} tokens scores {chance:.2f}. {cause}",
            fix=fix,
            rows=first.rows,
            evidence={"losses": list(first.losses), "chance": chance},
        )


def _cause(first: FirstLosses) -> tuple[str, str]:
    if first.tokenizer_matches is False:
        return "The tokenizer has a different vocabulary than the checkpoint", _LOAD_TOKENIZER
    if first.unloaded:
        cause = f"These weights were not loaded, and are random: {some(first.unloaded)}"
        return cause, "Load the checkpoint with its saved config, and with the model class that saved it"
    if first.changed_keys:
        keys = some(first.changed_keys)
        return f"Its config differs from the checkpoint's in {keys}", f"Keep the checkpoint's values for {keys}"
    if first.random_adapter:
        return "The adapter starts with random lora_B matrices", "Set init_lora_weights=True in the adapter's config"
    if first.tokenizer_matches:
        cause = "The weights were loaded and the tokenizer matches, so the data is the likely cause"
        return cause, "Decode these rows. If they were stored with another tokenizer's ids, tokenize them again"
    return "The weights were loaded, so the likely cause is a wrong tokenizer", _LOAD_TOKENIZER
