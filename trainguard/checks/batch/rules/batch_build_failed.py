"""The dataset or the collator raises an exception, or the dataset is empty.

Why: the DataLoader builds batches several steps ahead of training, often in a worker process, and its exception names
no row. trainguard names the rows and, if it can, the column. For the first 20 failures it builds each row of the batch
alone in a dry run.

Example:
    {"input_ids": [5, 6, 7], "labels": None}

Fix: repair or filter out the rows that the finding names. If a column has different lengths, use a collator that pads
it, such as `DataCollatorForSeq2Seq` for labels.

Quiet for: any batch that can be built.
"""

from trainguard.checks.batch.facts import BuildFailure, EmptyData
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error")

_COLUMN_FAULTS = {
    "none": ("holds None", "Fill in or filter out the rows where {column!r} is None"),
    "missing": ("is missing from some rows", "Add {column!r} to every row, or remove it from all rows"),
    "text": ("holds text instead of numbers", "Convert {column!r} to ids, or drop it with remove_columns"),
    "ragged": (
        "has different lengths within a batch ({detail})",
        "Pad {column!r} in the collator. DataCollatorForSeq2Seq and DataCollatorForTokenClassification pad labels too",
    ),
}


def judge(failure: BuildFailure, setup: Setup) -> Findings:
    stage = "collator" if failure.stage == "collator" else "dataset"
    message = f"A batch cannot be built: the {stage} raised {failure.error}"
    fix = f"Repair or filter out the listed rows, or correct the {stage} at this line"
    evidence = {"stage": failure.stage, "error": failure.error}
    if fault := failure.fault:
        problem, fix = (text.format(column=fault.column, detail=fault.detail) for text in _COLUMN_FAULTS[fault.kind])
        message = f"Column {fault.column!r} {problem}: the {stage} raised {failure.error}"
        evidence["column"] = fault.column
    yield RULE.error(message, fix=fix, location=failure.location, rows=failure.rows, evidence=evidence)


def judge_empty(empty: EmptyData, setup: Setup) -> Findings:
    yield RULE.error(
        "The dataset is empty, so no batch can be built",
        fix="Check the data file, and any filter or block size that could have dropped every row",
    )
