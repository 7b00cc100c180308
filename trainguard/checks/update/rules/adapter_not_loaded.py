"""An adapter that was read from disk still has its initial weights, or the model is wrapped by PEFT twice.

Why: if the saved keys match nothing, PEFT only warns, and training continues from an empty adapter. A model that is
wrapped twice saves its adapter with a doubled key prefix, and those keys later match nothing.

An adapter counts as not loaded if all its `lora_B` matrices are zero when training starts. `check` needs the weights
for this.

Example:
    model = PeftModel.from_pretrained(base, "adapter")
    model = get_peft_model(model, config)

Fix:
    model = PeftModel.from_pretrained(base, "adapter", is_trainable=True)

Quiet for: a new adapter, an inactive one, and a second adapter made by `add_adapter`. A trainable adapter that was
saved before its first update looks the same as one that failed to load, and is reported.
"""

from trainguard.checks.update.facts.loading import InitialAdapter, NestedAdapters
from trainguard.core.rule import Findings, Need, Rule, Setup

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    needs=(Need(lambda setup: setup.hyperparameters.adapter, "the model has no adapter"),),
    suppressed_by=("nothing-trainable",),
)


def judge(adapter: InitialAdapter, setup: Setup) -> Findings:
    if adapter.zero == adapter.matrices:
        yield RULE.warning(
            f"The weights of adapter {adapter.name!r} were not loaded: its config was read from disk, but all "
            f"{adapter.matrices} lora_B matrices are still zero",
            fix="Load it with PeftModel.from_pretrained(base, path, is_trainable=True), where base has the same model "
            "class that the adapter was trained on",
            location=f"adapter {adapter.name}",
            evidence={"adapter": adapter.name},
        )


def judge_nesting(nested: NestedAdapters, setup: Setup) -> Findings:
    if nested.depth > 1:
        yield RULE.warning(
            "The model is wrapped in a PeftModel twice, so the saved adapter will not load: its keys get a doubled "
            "prefix and will not match the base model",
            fix="Wrap the model once. To continue training an adapter, load it with is_trainable=True, and do not call "
            "get_peft_model or pass peft_config",
            location="model",
            evidence={"depth": nested.depth},
        )
