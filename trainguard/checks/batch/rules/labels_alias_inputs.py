"""The labels share memory with the inputs.

Why: `labels = batch["input_ids"]` makes no copy, so masking the labels writes -100 into the inputs, and the embedding
fails with "index out of range in self" or a device-side assert. trainguard clones the labels (a note). If masking has
already changed the inputs, it restores the batch that a correct collator would return (a warning). If the original ids
cannot be recovered for certain, it does not guess. That is an error, or a warning if a custom model or loss gets the
ids next. Inside `compute_loss`, only the ids that are passed to the model are restored.

Example:
    labels = batch["input_ids"]
    labels[labels == tokenizer.pad_token_id] = -100

Fix:
    labels = batch["input_ids"].clone()

Quiet for: equal values in separate memory, and disjoint slices of one buffer. Overlapping slices such as `x[:, :-1]`
and `x[:, 1:]` do share memory.
"""

from trainguard.checks.batch.facts import Alias
from trainguard.core.facts.setup import ModelFacts
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "note", "warning", "error")

_OUTCOMES: dict[str, tuple[Severity, str]] = {
    "intact": ("note", "masking the labels would overwrite the inputs, so trainguard cloned the labels"),
    "repaired": ("warning", "masking the labels wrote -100 into the inputs. trainguard restored the inputs"),
    "rewritten": ("error", "masking the labels and replacing input tokens (as in MLM) overwrote the original ids"),
    "untraced": ("error", "-100 was written into the inputs, and trainguard cannot restore the original ids"),
}


def judge(alias: Alias, setup: Setup) -> Findings:
    severity, consequence = _OUTCOMES[alias.outcome]
    stock = setup.model.stock and setup.model.library and (alias.at_model or not setup.custom_loss)
    if severity == "error" and not stock and setup.model != ModelFacts():
        # Custom code may still remove the -100. If it does not, token-id-out-of-range reports it.
        severity = "warning"
    yield RULE.finding(
        severity,
        f"{alias.labels} and {alias.inputs} share memory; {consequence}",
        fix=f'Copy the labels where they are created, before masking: labels = batch["{alias.inputs}"].clone(), '
        "or .copy() for an array or a list",
        location=alias.location,
        rows=alias.rows,
        evidence={"labels": alias.labels, "inputs": alias.inputs, "outcome": alias.outcome},
    )
