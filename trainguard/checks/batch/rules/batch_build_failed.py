"""The data set or the collator raises, or there is no row to build a batch from.

Why: the exception comes from a loader worker, some steps ahead of training, and names no row.

Example:
    {"input_ids": [5, 6, 7], "labels": None}

Fix: repair or filter the rows that the finding names. For ragged columns, use a collator that pads them, such as
`DataCollatorForSeq2Seq` for labels.

Quiet for: any batch that can be built.
"""

from trainguard.checks.batch.facts import BuildFailure, EmptyData
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error")

_FAULTS = {
    "none": ("holds None", "fill in or filter out the rows where {column!r} is None"),
    "missing": ("is missing from some rows", "give every row a {column!r}, or remove it from all"),
    "text": ("holds text, which is no tensor", "tokenize {column!r} or turn it into ids, or remove the column"),
    "ragged": (
        "has different lengths ({detail})",
        "pad {column!r} in the collator (DataCollatorForSeq2Seq and DataCollatorForTokenClassification pad labels too)",
    ),
}


def judge(failure: BuildFailure, setup: Setup) -> Findings:
    message = f"the {failure.stage} raised {failure.error}"
    fix = f"repair or filter out the rows, or correct the {failure.stage} at this line"
    evidence = {"stage": failure.stage, "error": failure.error}
    if fault := failure.fault:
        symptom, fix = (text.format(column=fault.column, detail=fault.detail) for text in _FAULTS[fault.kind])
        message = f"column {fault.column!r} {symptom}, and {message}"
        evidence["column"] = fault.column
    yield RULE.error(message, fix=fix, location=failure.location, rows=failure.rows, evidence=evidence)


def judge_empty(empty: EmptyData, setup: Setup) -> Findings:
    yield RULE.error(
        "the data set is empty, so no batch can be built",
        fix="check the data file, and any filter or block size that could have dropped every row",
    )
