"""Evaluation generates far fewer tokens than its targets have.

Why: by default, `generate` stops after 20 tokens. Every prediction is then truncated, and ROUGE, BLEU or the word error
rate say little about the model. It is a warning if the median target is more than 2.25 times as long as that limit,
and a note if it is longer by less.

Example:
    Seq2SeqTrainingArguments(predict_with_generate=True)

Fix:
    Seq2SeqTrainingArguments(predict_with_generate=True, generation_max_length=128)

Quiet for: a length that is set in the training arguments or the generation config; decoder-only models.
"""

from statistics import median

from trainguard.checks.run.facts.evaluation import GenerationLength
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note", otherwise="no evaluation generated text for compute_metrics")

WARNING_RATIO = 2.25
"""The median target length over the limit. Below this, a metric still sees about half of each answer."""


def judge(length: GenerationLength, setup: Setup) -> Findings:
    if length.default is not None and (middle := median(length.targets)) > length.default:
        yield RULE.finding(
            "warning" if middle > WARNING_RATIO * length.default else "note",
            f"Evaluation truncates the generated answers: the default max_length is {length.default} tokens, but the "
            f"median target has {middle:.0f}",
            fix=f"Set generation_max_length={max(length.targets)}",
            location="args.generation_max_length",
            evidence={"key": "generation_max_length", "limit": length.default, "median": middle},
        )
