"""The model or the loss raises on a row of the data.

Why: the exception names no row, and comes only when that row is drawn, which may be hours in. This rule speaks where no
other can name the cause. Live, the error is also an instance of the exception's own class, so `except` clauses hold.

Example:
    labels = tokenizer(transcript).input_ids   # 500 tokens for Whisper, whose decoder takes 448

Fix: repair or filter the rows that the finding names, or correct the code at the line that it names.

Quiet for: an exception that your own code catches, running out of memory, and in preflight one that only the lack of a
GPU or of weights brings about.
"""

from trainguard.core.facts.forward import FailedPass
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__, __doc__, "error", suppressed_by=("batch-shape-mismatch", "image-token-mismatch"), explains_exception=True
)


def judge(failure: FailedPass, setup: Setup) -> Findings:
    if failure.ranges is not None:
        ranges = ", ".join(f"{key} {low} to {high}" for key, (low, high) in failure.ranges.items())
        message = f"a kernel of the run has failed, and the device can no longer be used ({failure.error})"
        message += "; the usual cause is an index out of range" + (
            f", and the last batch has {ranges}" if ranges else ""
        )
        fix = "run these rows on the CPU, or with CUDA_LAUNCH_BLOCKING=1, where the exception names the line"
    elif failure.narrowed:
        subject = "this row" if len(failure.rows) == 1 else "these rows"
        message = f"on {subject}, and on no other of the batch, the model or its loss raises {failure.error}"
        fix = f"repair or filter out {subject}, or make the code at this line allow for such data"
    else:
        shapes = ", ".join(f"{key} {shape}" for key, shape in failure.shapes.items())
        message = (f"on a batch of {shapes}, " if shapes else "") + f"the model or its loss raises {failure.error}"
        fix = "give the code at this line the batch that it expects, or correct that code"
    evidence = {"error": failure.error, "shapes": {key: list(shape) for key, shape in failure.shapes.items()}}
    yield RULE.error(message, fix=fix, location=failure.location, rows=failure.rows, evidence=evidence)
