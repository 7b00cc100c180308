"""Newly initialised weights take part in the loss, and are frozen.

Why: `from_pretrained` fills what the checkpoint lacks with random values, such as a pooler or a head. An adapter
freezes them too and does not save them, so each later load draws others, and the trained model is lost.

Example:
    model = AutoModelForSequenceClassification.from_pretrained("microsoft/deberta-v3-base")
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS"))

Fix:
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", modules_to_save=["pooler"]))

Quiet for: a pooler that the loss does not use; an adapter's own frozen matrices, as in LoRA-FA; random projections in
modules of your own. It needs transformers 5.

Reports: https://github.com/huggingface/peft/issues/2171
"""

from trainguard.checks.update.facts import FrozenRandom
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "warning", suppressed_by=("nothing-trainable", "weights-not-loaded"))


def judge(frozen: FrozenRandom, setup: Setup) -> Findings:
    if not frozen.names:
        return
    message = f"the checkpoint lacks {some(frozen.names)}, so they are newly initialised at random, and they are frozen"
    fix = "call requires_grad_(True) on them before the optimizer is built"
    if frozen.unsaved:
        modules = sorted({name.removeprefix("base_model.model.").removesuffix(".weight") for name in frozen.names})
        message += ". The adapter does not save them, so each load draws others"
        fix = f"add {modules[:KEPT]} to the adapter's modules_to_save"
    yield RULE.warning(message, fix=fix, location=frozen.names[0], evidence={"names": [*frozen.names[:KEPT]]})
