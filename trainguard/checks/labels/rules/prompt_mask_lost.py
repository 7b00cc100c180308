"""The dataset masks its prompts, but the batch trains on them anyway.

Why: `DataCollatorForLanguageModeling` builds new labels from the inputs, and Trainer removes mask columns that the
model does not take. The run then spends its updates on system prompts and questions, and its loss looks fine. The rule
warns if 90% of a batch's masked rows lose their mask.

Example:
    row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
    Trainer(data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False))

Fix:
    Trainer(data_collator=DataCollatorForSeq2Seq(tokenizer))

Quiet for: labels that mask only padding; masked language modelling; a mask that reaches a custom loss; TRL's
`completion_only_loss=False`.

Reports: https://github.com/huggingface/trl/issues/1507, https://github.com/huggingface/trl/issues/3279
"""

from trainguard.checks.labels.facts import IgnoredMask
from trainguard.checks.labels.rules._tokens import quote
from trainguard.core.rule import Findings, Rule, Setup

# A bug loses every mask. A collator that unmasks only some rows does so on purpose.
MIN_LOST_SHARE = 0.9

RULE = Rule(__name__, __doc__, "warning")


def judge(mask: IgnoredMask, setup: Setup) -> Findings:
    has_custom_loss = setup.custom_loss or not setup.model.stock
    if mask.count < MIN_LOST_SHARE * mask.marked or (mask.other_columns and has_custom_loss):
        return
    if mask.column == "completion_mask" and getattr(setup.args, "completion_only_loss", None) is False:
        return  # TRL was told to train on prompts, and leaves the column in the data.
    if mask.column == "labels":
        cause = "the collator replaces the labels"
        fix = "Use a collator that keeps and pads the dataset's labels, such as DataCollatorForSeq2Seq"
    else:
        cause = "Trainer removes that column" if mask.removed else "nothing applies it to the labels"
        fix = f"Give each row labels that are -100 where {mask.column!r} is 0, and pad them with DataCollatorForSeq2Seq"
    yield RULE.warning(
        f"The prompt is trained although the dataset masks it: {mask.count} rows of a batch have a mask in "
        f"{mask.column!r}, but {cause}. The trained prompt tokens include {quote(setup, mask.tokens)}",
        fix=fix,
        rows=mask.rows,
        location=None if mask.removed else mask.location,
        evidence={"column": mask.column, "rows": mask.count, "removed": mask.removed},
    )
