"""Labels share memory with the inputs.

Why: `labels = batch["input_ids"]` makes no copy, so masking the labels writes -100 into the inputs, and the embedding
fails with "index out of range in self" or a device-side assert. trainguard clones the labels (a note). If masking
already reached the inputs, it restores the batch that a correct collator gives (a warning). If the original ids
cannot be recovered for certain, it does not guess (an error, or a warning where your own code gets the ids next).

Example:
    labels = batch["input_ids"]
    labels[labels == tokenizer.pad_token_id] = -100

Fix:
    labels = batch["input_ids"].clone()

Quiet for: equal values in separate memory, and disjoint slices of one buffer. Overlapping slices such as `x[:, :-1]`
and `x[:, 1:]` are aliases.
"""

from trainguard.checks.batch.facts import Alias
from trainguard.core.facts.setup import ModelFacts
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "note", "warning", "error")

_OUTCOMES: dict[str, tuple[Severity, str]] = {
    "intact": ("note", "trainguard cloned the labels, so that masking them cannot reach the inputs"),
    "repaired": ("warning", "masking the labels wrote -100 into the inputs. trainguard restored the inputs"),
    "rewritten": ("error", "both were then rewritten, as MLM does, so the labels no longer hold the original ids"),
    "untraced": ("error", "-100 was written into the inputs in a way that cannot be undone for certain, e.g. by NumPy"),
}


def judge(alias: Alias, setup: Setup) -> Findings:
    severity, consequence = _OUTCOMES[alias.outcome]
    stock = setup.model.stock and setup.model.library and (alias.at_model or not setup.custom_loss)
    if severity == "error" and not stock and setup.model != ModelFacts():
        severity = "warning"  # The user's own code may yet take the ignore index out. If not, the embedding will tell.
    yield RULE.finding(
        severity,
        f"{alias.labels} and {alias.inputs} are the same memory; {consequence}",
        fix=f'copy before masking: labels = batch["{alias.inputs}"].clone()  (.copy() for an array or a list)',
        location=alias.location,
        rows=alias.rows,
        evidence={"labels": alias.labels, "inputs": alias.inputs, "outcome": alias.outcome},
    )
