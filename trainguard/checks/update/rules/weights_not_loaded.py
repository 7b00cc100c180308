"""Most of a pretrained model has not come from its checkpoint.

Why: where the names or the shapes in a checkpoint do not fit the class that loads it, `from_pretrained` only logs
that, and the fine-tune starts from random layers. A model that is built from a checkpoint's config has none of its
weights, which a classifier or an adapter cannot mean. For a language model, which may be pretrained so, it is a
note.

Example:
    AutoModel.from_pretrained("bert-base-uncased", intermediate_size=1024, ignore_mismatched_sizes=True)

Fix: load the checkpoint with its own config, and with the Auto class of the task.

Quiet for: a new head or pooler; a config of your own, or a resized one; weights that are loaded afterwards.
It needs transformers 5.
"""

from trainguard.checks.update.facts import Loading, NeverLoaded
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning", "note")

# A head, a pooler or a projector is a few matrices, however large.
FEWEST_MATRICES, SHARE = 8, 0.5


def judge(loading: Loading, setup: Setup) -> Findings:
    share = loading.fresh_elements / max(loading.fresh_elements + loading.loaded, 1)
    if len(loading.fresh) >= FEWEST_MATRICES and share > SHARE:
        yield RULE.warning(
            f"{len(loading.fresh):,} matrices ({share:.0%} of the model) were not loaded from {loading.source}, and "
            f"are newly initialised at random: {some(loading.fresh)}",
            fix="load the checkpoint with its own config and the Auto class of the task",
            location=loading.fresh[0],
            evidence={"share": share, "names": [*loading.fresh[:KEPT]]},
        )


def judge_config(built: NeverLoaded, setup: Setup) -> Findings:
    if setup.model.tokens or built.frozen:
        yield RULE.finding(
            "warning" if built.frozen or setup.model.classes else "note",
            f"the model is built from the config of {built.source} without its pretrained weights, so it is randomly "
            f"initialised{', and frozen' if built.frozen else ''}",
            fix="build it with from_pretrained(name, config=config)",
            location="model",
            evidence={"source": built.source},
        )
