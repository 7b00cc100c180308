"""Trainer removes a column that is meant for the loss.

Why: Trainer keeps only the columns that the model's `forward` names. Without its targets a run fails with a message
about a missing loss; without its weights it finishes, unweighted.

Example:
    def compute_loss(self, model, inputs, **kwargs):
        weights = inputs.pop("weights", None)   # always None

Fix: name the targets `labels`. For a column that a custom loss reads, set `remove_unused_columns=False`.

Quiet for: text and id columns, targets that the batch also has as labels, and TRL's own losses when it comes to
targets. A column named `weight` counts only under a custom loss, since it may describe the thing in the row.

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
            harm, fix = "has no targets", f"rename {name!r} to 'labels', or list it in label_names"
        elif name == "labels" and not has_targets and setup.custom_loss:
            harm, fix = "has no targets", "set label_names=['labels'] in the training arguments"
        elif not has_weights and (_WEIGHTS.fullmatch(name) or (name.lower() == "weight" and setup.custom_loss)):
            harm, fix = "is not weighted", f"set remove_unused_columns=False, and apply {name!r} in compute_loss"
        else:
            continue
        yield RULE.warning(
            f"Trainer removes the column {name!r}, which the model's forward does not name, so the loss {harm}; "
            f"the batch holds {', '.join(columns.batch_keys)}",
            fix=fix,
            evidence={"column": name, "batch": list(columns.batch_keys)},
        )
        return
