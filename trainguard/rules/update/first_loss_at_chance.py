"""A pretrained language model starts no better than a uniform guess.

Why: a model that has learned a language predicts text far better than the logarithm of its vocabulary. If it does not,
it is being given something else than it was trained on, or part of it was not loaded, and the run starts from nothing.

Example:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")

Fix: tokenize with the checkpoint's own tokenizer, and read the list of missing weights that `from_pretrained` logs.

Quiet for: training from scratch, checkpoints of random weights, a new head, virtual tokens, custom losses and resumed
runs.

Reports: https://github.com/haotian-liu/LLaVA/issues/256, https://github.com/huggingface/transformers/issues/6513
"""

from math import log

from trainguard.facts.update import OpeningLoss
from trainguard.rules.protocol import Findings, Rule, Setup

# A model that knows nothing scatters a little to both sides of the uniform loss.
OF_CHANCE = 0.98

_CAUSES = ("label-shift", "padding-in-loss", "attention-mask-wrong", "new-tokens-frozen")

RULE = Rule(
    __name__, __doc__, "warning", suppressed_by=(*_CAUSES, "loss-scaled-by-accumulation", "tied-weights-broken")
)


def judge(opening: OpeningLoss, setup: Setup) -> Findings:
    vocabulary = setup.model.vocabulary
    if vocabulary and min(opening.losses) >= OF_CHANCE * (chance := log(vocabulary)):
        losses = " and ".join(f"{loss:.2f}" for loss in opening.losses)
        yield RULE.warning(
            f"this pretrained model starts with losses of {losses}; "
            f"a uniform guess among its {vocabulary} tokens scores {chance:.2f}",
            fix="tokenize with the checkpoint's own tokenizer, and check that from_pretrained found all its weights",
            rows=opening.rows,
            evidence={"losses": list(opening.losses), "chance": chance},
        )
