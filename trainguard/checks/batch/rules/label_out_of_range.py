"""A label is neither the ignore index nor one of the head's outputs.

Why: the loss fails with "Target is out of bounds" or a device-side assert, and a fused loss may read other memory and
go on. The usual causes are classes counted from 1, a `num_labels` left at its default of 2, and -1 for rows without a
label. `run_glue.py` takes its classes from the training rows, and stops with a KeyError on any other label.

Example:
    AutoModelForSequenceClassification.from_pretrained(name)   # 2 outputs, for labels 0 to 4

Fix:
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=5)

Quiet for: regression, multi-label targets, span positions, and a custom loss that gives labels its own meaning.
"""

from trainguard.checks.batch.rules._where import locate, spot
from trainguard.checks.data.facts import UnseenLabels
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no batch had integer labels for a head of known size")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "label":
        return
    if not (index.proven or index.fused) and (setup.custom_loss or not setup.model.vocabulary):
        yield RULE.skipped("labels beyond the head's outputs could not be followed to the loss")
        return
    rows, evidence = locate(index)
    value, outputs = index.value, index.limit
    if index.gathered_at is not None:
        yield RULE.error(
            f"index {value}{spot(evidence)} is outside the {outputs} entries that it selects from (0 to {outputs - 1})",
            fix="only a loss such as cross_entropy leaves out -100: index with labels.clamp(min=0), and mask the result"
            if value == IGNORE
            else "correct or filter out these rows, or the code that computes the index",
            location=index.gathered_at or None,
            rows=rows,
            evidence={"label": value, "outputs": outputs, **evidence},
        )
        return
    if value == IGNORE:
        fix = "mark what has no label with the loss's own ignore_index, or leave that at -100"
    elif value < 0:
        fix = "mark what has no label with -100, or filter those rows out"
    elif setup.model.vocabulary:
        fix = "tokenize with the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer))"
    else:
        fix = f"number the classes from 0, or load the model with num_labels={value + 1} or more"
    doubt = ", and goes into a fused loss, which may not check it" if index.fused else ""
    yield RULE.finding(
        "error" if index.proven else "warning",
        f"label {value}{spot(evidence)} is outside the head's {outputs} outputs (0 to {outputs - 1}){doubt}",
        fix=fix,
        rows=rows,
        evidence={"label": value, "outputs": outputs, **evidence},
    )


def judge_unseen(unseen: UnseenLabels, setup: Setup) -> Findings:
    yield RULE.error(
        f"no training row has the label {some(unseen.labels, 5)}, so run_glue.py stops with a KeyError; "
        f"its classes are {some(unseen.classes, 10)}",
        fix="correct or drop these rows, or add training rows with the label; "
        "run_classification.py takes the classes of all splits, and text_column_names marks a config as its own",
        rows=unseen.rows,
        location=unseen.location,
        evidence={"labels": list(unseen.labels[:20]), "outputs": len(unseen.classes)},
    )
