"""Trainer removes a dataset column that the loss needs.

Why: Trainer keeps only the columns that are parameters of the model's `forward`. Without its targets, a run fails with
a message about a missing loss. Without its sample weights, it finishes unweighted. Columns are recognised by name:
`label`, `target`, `y`, `weights`, `sample_weight` and similar.

Example:
    def compute_loss(self, model, inputs, **kwargs):
        weights = inputs.pop("weights", None)   # always None

Fix: rename the target column to `labels`. For a column that a custom loss reads, set `remove_unused_columns=False`.

Quiet for: text and id columns; a target column if the batch has labels anyway, or the loss is built into TRL. A column
named `weight` counts only with a custom loss, since it may be an ordinary feature.

Reports: https://github.com/huggingface/transformers/issues/19599, https://github.com/huggingface/transformers/issues/25054
"""

import re

from trainguard.checks.labels.facts import DroppedColumns
from trainguard.core.rule import Findings, Rule, Setup

_TARGETS = re.compile(r"(\w+_)?(labels?|targets?)|y", re.IGNORECASE)
_HAS_TARGETS = re.compile(r"label|target|^y$|_positions$", re.IGNORECASE)
_WEIGHTS = re.compile(r"weights|(sample|loss|example|token|instance)_weights?", re.IGNORECASE)

RULE = Rule(__name__, __doc__, "warning")


def judge(columns: DroppedColumns, setup: Setup) -> Findings:
    has_targets = setup.fused_loss or any(_HAS_TARGETS.search(key) for key in columns.batch_keys)
    has_weights = any("weight" in key.lower() for key in columns.batch_keys)
    for name in columns.dropped:
        if _TARGETS.fullmatch(name) and not has_targets and name != "labels":
            effect, fix = "has no targets", f"Rename {name!r} to 'labels', or list it in label_names"
        elif name == "labels" and not has_targets and setup.custom_loss:
            effect, fix = "has no targets", "Set label_names=['labels'] in the training arguments"
        elif not has_weights and (_WEIGHTS.fullmatch(name) or (name.lower() == "weight" and setup.custom_loss)):
            effect, fix = "is not weighted", f"Set remove_unused_columns=False, and apply {name!r} in compute_loss"
        else:
            continue
        yield RULE.warning(
            f"The loss {effect}: Trainer removes the column {name!r}, because it is not a parameter of the model's "
            f"forward. The batch has only {', '.join(columns.batch_keys)}",
            fix=fix,
            evidence={"column": name, "batch": list(columns.batch_keys)},
        )
        return
