"""A name in an adapter's `target_modules` matches no module.

Why: PEFT complains only if no name matches. With a misspelt name, or a list written for another architecture, the
layers that were meant stay frozen and the run learns less than planned.

Example:
    LoraConfig(target_modules=["q_proj", "v_prj"])

Fix:
    LoraConfig(target_modules=["q_proj", "v_proj"])

Quiet for: patterns, "all-linear", PEFT's own defaults, modules left out by `layers_to_transform` or
`exclude_modules`, and adapters that are not trained.

Reports: https://github.com/huggingface/peft/issues/1959, https://github.com/bghira/SimpleTuner/issues/766
"""

from difflib import get_close_matches

from trainguard.checks.update.facts import UnmatchedTargets
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT

RULE = Rule(__name__, __doc__, "warning")


def judge(targets: UnmatchedTargets, setup: Setup) -> Findings:
    unused = [name for name in targets.available if name not in targets.matched]
    nearest = {name: close[0] for name in targets.unmatched if (close := get_close_matches(name, unused, 1))}
    names = ", ".join(
        f"{name!r} (did you mean {nearest[name]!r}?)" if name in nearest else repr(name)
        for name in targets.unmatched[:KEPT]
    )
    yield RULE.warning(
        f"target_modules lists names that no module has, so nothing is adapted for them: {names}",
        fix=f'correct or remove them, or use "all-linear"; this model has {", ".join(targets.available[:KEPT])}',
        location=f"peft_config[{targets.adapter!r}].target_modules",
        evidence={"unmatched": list(targets.unmatched), "matched": list(targets.matched), "nearest": nearest},
    )
