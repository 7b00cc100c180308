"""Evaluation generates far fewer tokens than its targets have.

Why: without a length of its own, `generate` stops after 20 tokens. Every prediction is cut short, and ROUGE, BLEU or
the word error rate say little about the model.

Example:
    Seq2SeqTrainingArguments(predict_with_generate=True)

Fix:
    Seq2SeqTrainingArguments(predict_with_generate=True, generation_max_length=128)

Quiet for: a length that the arguments or the generation config give. Targets that are at most about twice as long
get a note.
"""

from statistics import median

from trainguard.checks.run.facts.evaluation import GenerationLength
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note")

# The median target against the limit. Short of this, a metric still sees about half of each answer.
FAR = 2.25


def judge(length: GenerationLength, setup: Setup) -> Findings:
    if length.default is not None and (usual := median(length.targets)) > length.default:
        yield RULE.finding(
            "warning" if usual > FAR * length.default else "note",
            f"evaluation cuts each generated answer at the default max_length of {length.default} tokens, and half of "
            f"the targets have {usual:.0f} or more",
            fix=f"set generation_max_length={max(length.targets)}",
            location="args.generation_max_length",
            evidence={"key": "generation_max_length", "limit": length.default, "median": usual},
        )
