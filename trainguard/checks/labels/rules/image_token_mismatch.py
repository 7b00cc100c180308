"""The number of image placeholder tokens in a batch differs from the number of image features.

Why: the model replaces each placeholder with one feature, and raises if the counts differ. Its error names no row, and
comes only when the first long sample is drawn. `trainguard check` finds that sample before training.

Example:
    processor(text=texts, images=images, truncation=True, max_length=512)   # truncates the placeholders

Fix: raise `max_length` or set it to None, or use smaller images. Give each image one placeholder in the text, and let
the processor expand it.

Quiet for: any batch that the model accepts.

Reports: https://github.com/huggingface/trl/pull/5927, https://github.com/huggingface/transformers/issues/36002
"""

import re

import numpy as np

from trainguard.core.facts.crash import Crash
from trainguard.core.rule import Findings, Rule, Setup

_MODEL_ERROR = re.compile(
    r"(image|video) (features and \w+ tokens do not match|placeholder tokens.*(not match|truncated))", re.IGNORECASE
)

RULE = Rule(__name__, __doc__, "error", otherwise="no batch has both images and text")


def judge(failure: Crash, setup: Setup) -> Findings:
    if (error := next(filter(_MODEL_ERROR.search, (failure.error, *failure.earlier)), None)) is None:
        return
    batch, rows, is_truncated = failure.batch, failure.batch.rows, False
    evidence: dict[str, object] = {"error": error}
    message = "The number of image placeholder tokens does not match the number of image features"
    # The model's feature count is not shown, because LLaVA multiplies it by the hidden size.
    if (column := batch.columns.get("input_ids")) and len(column.shape) == 2 and column.high is not None:
        is_placeholder = np.isin(batch.array("input_ids"), list(setup.model.placeholder_ids))
        evidence["placeholders"] = is_placeholder.sum(axis=1).tolist()
        if is_truncated := bool(is_placeholder[:, -1].any()):
            rows = batch.rows_at("input_ids", is_placeholder[:, -1])
            message = (
                f"Image tokens are cut off: truncation at {column.shape[1]:,} tokens falls inside an image, "
                "so there are fewer placeholder tokens than image features"
            )
        else:
            message += f". Placeholders per row: {', '.join(map(str, is_placeholder.sum(axis=1)))}"
    fix = "Raise max_length or set it to None, or use smaller images"
    if not is_truncated:
        fix = "Give each image one placeholder and let the processor expand it. If rows are truncated, raise max_length"
    yield RULE.error(message, fix=fix, rows=rows, evidence=evidence)
