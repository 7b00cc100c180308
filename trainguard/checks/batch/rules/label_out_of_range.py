"""A label is neither the ignore index nor one of the head's outputs.

Why: the loss fails with "Target is out of bounds" or a device-side assert, and a fused loss may read out-of-bounds
memory and continue. The usual causes are classes numbered from 1, `num_labels` left at its default of 2, and -1 for
rows without a label. `run_glue.py` takes its classes from the training split, and stops with a KeyError on any other
label. A label that trainguard cannot trace to the loss, or that goes into a custom fused loss, is only a warning.

Example:
    AutoModelForSequenceClassification.from_pretrained(name)   # 2 outputs, for labels 0 to 4

Fix:
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=5)

Quiet for: regression, multi-label targets, span positions, and a custom loss that remaps the labels.
"""

from trainguard.checks.batch.rules._where import locate, where_in_batch
from trainguard.checks.data.facts import UnseenLabels
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", otherwise="no batch had integer labels for a head of known size")


def judge(index: IndexOutOfRange, setup: Setup) -> Findings:
    if index.kind != "label":
        yield RULE.not_applicable(RULE.otherwise)
        return
    if not (index.proven or index.fused) and (setup.custom_loss or not setup.model.vocabulary):
        yield RULE.skipped("some labels exceed the head's outputs, but could not be traced to the loss")
        return
    rows, evidence = locate(index)
    value, outputs, where = index.value, index.limit, where_in_batch(evidence)
    if index.gathered_at is not None:
        yield RULE.error(
            f"Index {value}{where} is out of range: it selects from {outputs} entries (0 to {outputs - 1})",
            fix="Index with labels.clamp(min=0) and mask the result, since only losses like cross_entropy ignore -100"
            if value == IGNORE
            else "Filter out the listed rows, or correct the code that computes the index",
            location=index.gathered_at or None,
            rows=rows,
            evidence={"label": value, "outputs": outputs, **evidence},
        )
        return
    if value == IGNORE:
        fix = "Leave the loss's ignore_index at -100, or mark unlabeled positions with the ignore_index that you set"
    elif value < 0:
        fix = "Use -100 for rows or tokens that have no label, or filter those rows out"
    elif setup.model.vocabulary:
        fix = "Tokenize with the model's tokenizer, or call model.resize_token_embeddings(len(tokenizer))"
    elif setup.model.classes != outputs and not setup.model.stock:
        fix = f"Number the classes from 0, or give the head {value + 1} outputs or more: the largest label plus one"
    else:
        fix = f"Number the classes from 0, or load the model with num_labels={value + 1} or more"
    fused = ", and the custom fused loss may not check its labels" if index.fused else ""
    yield RULE.finding(
        "error" if index.proven else "warning",
        f"Label {value}{where} is out of range: the head has {outputs} outputs (0 to {outputs - 1}){fused}",
        fix=fix,
        rows=rows,
        evidence={"label": value, "outputs": outputs, **evidence},
    )


def judge_unseen(unseen: UnseenLabels, setup: Setup) -> Findings:
    yield RULE.error(
        f"Label {some(unseen.labels, 5)} is missing from the training split, so run_glue.py stops with a KeyError. "
        f"The training labels are {some(unseen.classes, 10)}",
        fix="Correct or drop the listed rows, or add training rows with the label. If you use run_classification.py, "
        "which accepts such labels, set text_column_names so that trainguard recognizes the script",
        rows=unseen.rows,
        location=unseen.location,
        evidence={"labels": list(unseen.labels[:20]), "outputs": len(unseen.classes)},
    )
