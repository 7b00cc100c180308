"""The data masks its prompts, and the batch trains on them all the same.

Why: `DataCollatorForLanguageModeling` builds new labels from the inputs, and Trainer removes mask columns that the
model does not take. The run then spends its updates on system prompts and questions, and its loss looks fine.

Example:
    row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
    Trainer(data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False))

Fix:
    Trainer(data_collator=DataCollatorForSeq2Seq(tokenizer))

Quiet for: labels that mask only padding, masked language modelling, and a mask that reaches a custom loss.

Reports: https://github.com/huggingface/trl/issues/1507, https://github.com/huggingface/trl/issues/3279
"""

from trainguard.checks.labels.facts import IgnoredMask
from trainguard.checks.labels.rules._tokens import spell
from trainguard.core.rule import Findings, Rule, Setup

# The fault is in code, so it loses every mask. A collator that unmasks some rows does so on purpose.
SHARE = 0.9

RULE = Rule(__name__, __doc__, "warning")


def judge(mask: IgnoredMask, setup: Setup) -> Findings:
    own_loss = setup.custom_loss or not setup.model.stock
    if mask.count < SHARE * mask.marked or (mask.other_columns and own_loss):
        return
    if mask.column == "completion_mask" and getattr(setup.args, "completion_only_loss", None) is False:
        return  # TRL was told to train on prompts, and leaves the column in the data.
    if mask.column == "labels":
        cause = "the collator replaces the labels"
        fix = "use a collator that pads the labels it is given, such as DataCollatorForSeq2Seq"
    else:
        cause = "Trainer removes that column" if mask.removed else "nothing applies it to the labels"
        fix = f"give each row labels that are -100 where {mask.column!r} is 0, and pad them with DataCollatorForSeq2Seq"
    yield RULE.warning(
        f"{mask.count} rows of a batch mask their prompt in {mask.column!r}, but {cause}, "
        f"so the prompt is trained too: {spell(setup, mask.tokens)}",
        fix=fix,
        rows=mask.rows,
        location=None if mask.removed else mask.location,
        evidence={"column": mask.column, "rows": mask.count, "removed": mask.removed},
    )
