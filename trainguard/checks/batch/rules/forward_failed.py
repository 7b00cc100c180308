"""The model or the loss raises an exception on some rows of the data.

Why: the exception names no row, and comes only when that row is drawn, which may be hours into the run. In a batch of
up to 64 rows, trainguard runs each row alone in a dry run to name those that fail. This rule reports only what no other
rule explains. In a live run the error is also an instance of the original exception's class, so `except` clauses work.
An exception that leaves a custom loop stays as it is, and gets the finding as a note.

Example:
    labels = tokenizer(transcript).input_ids   # 500 tokens for Whisper, whose decoder takes 448

Fix: repair or filter out the rows that the finding names, or correct the code at the line that it names.

Quiet for: an exception that your code catches, running out of memory, and in `check` an exception that is caused only
by the lack of a GPU or of weights.
"""

from trainguard.core.facts.forward import FailedPass
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__, __doc__, "error", suppressed_by=("batch-shape-mismatch", "image-token-mismatch"), explains_exception=True
)


def judge(failure: FailedPass, setup: Setup) -> Findings:
    if failure.ranges is not None:
        message = f"A GPU kernel failed, usually because of an index out of range: {failure.error}"
        if ranges := ", ".join(f"{key} {low} to {high}" for key, (low, high) in failure.ranges.items()):
            message += f". Values in the last batch: {ranges}"
        fix = "Run the listed rows on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to see which line fails"
    elif failure.narrowed:
        rows = "this row" if len(failure.rows) == 1 else "these rows"
        message = f"The model or its loss fails on {rows}, but not on the rest of the batch: {failure.error}"
        fix = f"Repair or filter out {rows}, or make the code at this line handle such data"
    else:
        shapes = ", ".join(f"{key} of shape {shape}" for key, shape in failure.shapes.items())
        message = f"The model or its loss fails{f' on a batch with {shapes}' if shapes else ''}: {failure.error}"
        fix = "Correct the code at this line, or make the collator return the batch that it expects"
    evidence = {"error": failure.error, "shapes": {key: list(shape) for key, shape in failure.shapes.items()}}
    yield RULE.error(message, fix=fix, location=failure.location, rows=failure.rows, evidence=evidence)
