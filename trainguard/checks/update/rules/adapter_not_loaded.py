"""An adapter that was read from disk still has its initial values, or adapters are wrapped twice.

Why: PEFT only warns of keys that match nothing, and training goes on from an empty adapter. A model that is wrapped
twice saves its adapter under a doubled prefix, which is what then matches nothing.

Example:
    model = PeftModel.from_pretrained(base, "adapter")
    model = get_peft_model(model, config)

Fix:
    model = PeftModel.from_pretrained(base, "adapter", is_trainable=True)

Quiet for: a fresh adapter; one that is not active; a second adapter made by `add_adapter`. A trainable adapter that
was saved before its first update cannot be told from one that failed to load.
"""

from trainguard.checks.update.facts import InitialAdapter, NestedAdapters
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", suppressed_by=("nothing-trainable",))


def judge(adapter: InitialAdapter, setup: Setup) -> Findings:
    if adapter.zero == adapter.matrices:
        yield RULE.warning(
            f"the config of adapter {adapter.name!r} was read from disk, but its weights were not loaded: all "
            f"{adapter.matrices} lora_B matrices are still zero",
            fix="load it with PeftModel.from_pretrained(base, path, is_trainable=True), on a base of the class that it "
            "was trained on",
            location=f"adapter {adapter.name}",
            evidence={"adapter": adapter.name},
        )


def judge_nesting(nested: NestedAdapters, setup: Setup) -> Findings:
    if nested.depth > 1:
        yield RULE.warning(
            "the model is wrapped in a PeftModel twice, so the adapter is saved under a doubled prefix, and loading "
            "it on the base model will match no key",
            fix="wrap it once: to go on training an adapter, load it with is_trainable=True and pass no peft_config",
            location="model",
            evidence={"depth": nested.depth},
        )
