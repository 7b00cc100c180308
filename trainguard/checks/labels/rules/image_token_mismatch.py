"""A batch has more or fewer image placeholder tokens than its images have features.

Why: the model puts one feature in each placeholder's place, and raises when they do not pair up. The error names no
row, and comes only when the first long sample is drawn. Preflight finds that sample beforehand.

Example:
    processor(text=texts, images=images, truncation=True, max_length=512)   # cuts through the placeholders

Fix: raise the length limit or set it to None, or use smaller images. Give each image one placeholder in the text, and
let the processor expand it.

Quiet for: any batch that the model accepts.

Reports: https://github.com/huggingface/trl/pull/5927, https://github.com/huggingface/transformers/issues/36002
"""

import re

import numpy as np

from trainguard.core.facts.crash import Crash
from trainguard.core.rule import Findings, Rule, Setup

_COMPLAINT = re.compile(
    r"(image|video) (features and \w+ tokens do not match|placeholder tokens.*(not match|truncated))", re.IGNORECASE
)

RULE = Rule(__name__, __doc__, "error")


def judge(failure: Crash, setup: Setup) -> Findings:
    if (error := next(filter(_COMPLAINT.search, (failure.error, *failure.earlier)), None)) is None:
        return
    batch, rows, cut = failure.batch, failure.batch.rows, False
    evidence: dict[str, object] = {"error": error}
    message = "the placeholder tokens of a batch do not match its image features"
    # The model's own count of features is left out: LLaVA's is multiplied by their width.
    if (column := batch.columns.get("input_ids")) and len(column.shape) == 2 and column.high is not None:
        placed = np.isin(batch.array("input_ids"), list(setup.model.placeholder_ids))
        evidence["placeholders"] = placed.sum(axis=1).tolist()
        message += f"; its rows hold {evidence['placeholders']} placeholders"
        if cut := bool(placed[:, -1].any()):
            rows = batch.rows_at("input_ids", placed[:, -1])
            message += f", and the cut at {column.shape[1]} tokens falls inside an image"
    fix = "raise the length limit or set it to None, or use smaller images"
    if not cut:
        fix = f"give each image one placeholder and let the processor expand it; if rows are truncated, {fix}"
    yield RULE.error(message, fix=fix, rows=rows, evidence=evidence)
