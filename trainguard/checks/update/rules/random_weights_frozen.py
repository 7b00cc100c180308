"""Newly initialised weights affect the loss, but are frozen.

Why: `from_pretrained` fills whatever the checkpoint lacks with random values, such as a pooler or a head. An adapter
freezes those weights and does not save them, so each later load draws different values, and the trained model is lost.

It is checked at the first batch, and needs transformers 5. `check` needs the weights for this.

Example:
    model = AutoModelForSequenceClassification.from_pretrained("microsoft/deberta-v3-base")
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS"))

Fix:
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", modules_to_save=["pooler"]))

Quiet for: a pooler that the loss does not use; an adapter's frozen matrices, as in LoRA-FA; random projections in
custom modules.

Reports: https://github.com/huggingface/peft/issues/2171
"""

from trainguard.checks.update.facts.loading import FrozenRandom
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning", suppressed_by=("nothing-trainable", "weights-not-loaded"))


def judge(frozen: FrozenRandom, setup: Setup) -> Findings:
    if not frozen.names:
        return
    message = (
        f"Random weights are frozen: the checkpoint lacks {some(frozen.names)}, so they were newly initialised, but "
        "they are not trained"
    )
    fix = "Call requires_grad_(True) on them before building the optimizer"
    if frozen.unsaved:
        modules = sorted({name.removeprefix("base_model.model.").removesuffix(".weight") for name in frozen.names})
        message += ". The adapter does not save them, so they get different random values each time it is loaded"
        fix = f"Add {modules[:KEPT]} to the adapter's modules_to_save"
    yield RULE.warning(message, fix=fix, location=frozen.names[0], evidence={"names": [*frozen.names[:KEPT]]})
