"""Most of a pretrained model's weights were not loaded from its checkpoint.

Why: if the names or shapes in a checkpoint do not fit the class that loads it, `from_pretrained` only logs that, and
the fine-tune starts from random layers. A model that is built from a checkpoint's config has none of its weights.

It warns if at least 8 weight matrices were not loaded, and they hold more than 50% of all matrix elements. A model
built from a checkpoint's config draws a warning if it is a classifier or mostly frozen, as under an adapter. For a
language model, which may be pretrained that way, it is a note. It is checked at the first batch, and needs
transformers 5. `check` needs the weights for this.

Example:
    AutoModel.from_pretrained("bert-base-uncased", intermediate_size=1024, ignore_mismatched_sizes=True)

Fix: load the checkpoint with its saved config, and with the Auto class for the task.

Quiet for: a new head or pooler; a custom or resized config; weights that are loaded afterwards.
"""

from trainguard.checks.update.facts.loading import Loading, NeverLoaded
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

# A head, a pooler or a projector has only a few matrices, however large it is.
MIN_MATRICES, MAX_UNLOADED_SHARE = 8, 0.5

RULE = Rule(__name__, __doc__, "warning", "note")


def judge(loading: Loading, setup: Setup) -> Findings:
    share = loading.fresh_elements / max(loading.fresh_elements + loading.loaded_elements, 1)
    if len(loading.fresh) >= MIN_MATRICES and share > MAX_UNLOADED_SHARE:
        yield RULE.warning(
            f"Most of the model is randomly initialised: {len(loading.fresh):,} weight matrices ({share:.0%} of the "
            f"model) were not loaded from {loading.source}, namely {some(loading.fresh)}",
            fix="Load the checkpoint with its saved config, and with the Auto class for the task",
            location=loading.fresh[0],
            evidence={"share": share, "names": [*loading.fresh[:KEPT]]},
        )


def judge_config(built: NeverLoaded, setup: Setup) -> Findings:
    if setup.model.tokens or built.frozen:
        yield RULE.finding(
            "warning" if built.frozen or setup.model.classes else "note",
            f"The model is randomly initialised{' and frozen' if built.frozen else ''}: it was built from the config "
            f"of {built.source} without its pretrained weights",
            fix="Build the model with from_pretrained(name, config=config)",
            location="model",
            evidence={"source": built.source},
        )
