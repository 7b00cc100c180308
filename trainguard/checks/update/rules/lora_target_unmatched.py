"""A name in an adapter's `target_modules` matches no module.

Why: PEFT raises an error only if no name matches. With one misspelt name, or a list written for another architecture,
the intended layers get no adapter, and the run learns less than planned.

Example:
    LoraConfig(target_modules=["q_proj", "v_prj"])

Fix:
    LoraConfig(target_modules=["q_proj", "v_proj"])

Quiet for: regular expressions, "all-linear", PEFT's default targets, modules left out by `layers_to_transform` or
`exclude_modules`, and adapters that are not trained.

Reports: https://github.com/huggingface/peft/issues/1959, https://github.com/bghira/SimpleTuner/issues/766
"""

from difflib import get_close_matches

from trainguard.checks.update.facts.adapters import AdapterTargets
from trainguard.core.rule import Findings, Need, Rule, Setup
from trainguard.core.wording import KEPT

RULE = Rule(
    __name__, __doc__, "warning", needs=(Need(lambda setup: setup.hyperparameters.adapter, "the model has no adapter"),)
)


def judge(targets: AdapterTargets, setup: Setup) -> Findings:
    if not targets.unmatched:
        return
    unused = [name for name in targets.available if name not in targets.matched]
    nearest = {name: close[0] for name in targets.unmatched if (close := get_close_matches(name, unused, 1))}
    names = ", ".join(
        f"{name!r} (did you mean {nearest[name]!r}?)" if name in nearest else repr(name)
        for name in targets.unmatched[:KEPT]
    )
    yield RULE.warning(
        f"Some names in target_modules match no module, so they get no adapter: {names}",
        fix=f'Correct or remove these names, or use "all-linear". The model has {", ".join(targets.available[:KEPT])}',
        location=f"peft_config[{targets.adapter!r}].target_modules",
        evidence={"unmatched": list(targets.unmatched), "matched": list(targets.matched), "nearest": nearest},
    )
